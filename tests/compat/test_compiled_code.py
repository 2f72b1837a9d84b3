"""Compiled code is freed near the limit on memory mappings, and only there."""

import sys

import jax
import pytest

from npujax.compat import compiled_code


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the limit")
@pytest.mark.parametrize(("limit", "times_freed"), [(10**9, 0), (10, 1)])
def test_jax_forgets_its_compilations_only_near_the_limit(limit, times_freed, tmp_path, monkeypatch):
    (tmp_path / "limit").write_text(f"{limit}\n")
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(compiled_code, "_LIMIT", tmp_path / "limit")
        patch.setattr(jax, "clear_caches", lambda: calls.append(None))
        compiled_code.free_if_near_limit()
    assert len(calls) == times_freed
