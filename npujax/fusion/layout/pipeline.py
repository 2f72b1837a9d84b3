"""What `-lower-hfusion-pipeline` does to a module before it schedules the kernels."""

import dataclasses
from collections.abc import Callable

from npujax.fusion.kernels import as_the_pipeline_outlines, into_kernels
from npujax.fusion.layout import (
    flattening,
    interface,
    joins,
    propagation,
    reduces,
    reshapes,
    sizes,
    slices,
    transposes,
    units,
)
from npujax.fusion.layout.editor import Editor, Rules, joined
from npujax.fusion.normalize import normalized
from npujax.fusion.options import FusionOptions
from npujax.graph.ir import Graph, Module
from npujax.graph.passes import in_breadth_first_order, with_marks_applied

# Every pass of the compiler applies these on its way.
_TRIVIAL = joined(
    sizes.DIM_RULES,
    reshapes.TRIVIAL_RULES,
    slices.TRIVIAL_RULES,
    joins.TRIVIAL_RULES,
    transposes.TRIVIAL_RULES,
)
_FILLS = joined(transposes.FILL_RULES, joins.FILL_RULES)
_FOLDS = joined(_FILLS, transposes.FOLDING_RULES, reshapes.COMPOSING_RULES, slices.CONCAT_RULES)
_BEFORE_FLATTENING = joined(_TRIVIAL, reshapes.FILL_RULES, _FOLDS)
_AFTER_FLATTENING = joined(_TRIVIAL, _FOLDS)
_EMPTIES = joined(_TRIVIAL, sizes.EMPTY_RULES)
_UNIT_AXES = joined(
    _TRIVIAL, units.RULES, reshapes.FILL_RULES, _FILLS, reshapes.COMPOSING_RULES, sizes.EMPTY_RULES
)


def lowered(module: Module, options: FusionOptions) -> Module:
    """The kernels that the compiler's scheduler receives, and the functions that call them."""
    return laid_out(normalized(module), options)


def laid_out(module: Module, options: FusionOptions) -> Module:
    """The part of `lowered` that follows normalisation."""
    if not options.multi_kernel:
        module = _each(module, flattened)
    module = _each(as_the_pipeline_outlines(module, options, _tidied), _for_the_vector_unit)
    if options.multi_kernel:
        module = _each(module, lambda graph: graph if graph.place == "HOST" else flattened(graph))
    return into_kernels(_each(module, _in_final_order), options)


def _each(module: Module, change: Callable[[Graph], Graph]) -> Module:
    functions = {name: change(graph) for name, graph in module.functions.items()}
    return dataclasses.replace(module, entry=functions[module.entry.name], functions=functions)


def _tidy(editor: Editor, folds: Rules) -> None:
    editor.merge_repeats()
    editor.apply(folds, top_down=True)
    _rewrite(editor, joins.NORMAL_FORM_RULES)


def _rewrite(editor: Editor, rules: Rules) -> None:
    if editor.has(*rules):
        editor.apply(joined(_TRIVIAL, rules))


def flattened(graph: Graph) -> Graph:
    """The same function, on as few axes as its ops allow."""
    if any(0 in value.type.shape for value in graph.values()):
        return graph  # nothing can be inferred from a product that is zero
    editor = Editor(with_marks_applied(graph))
    _tidy(editor, _BEFORE_FLATTENING)
    editor.apply(slices.MOVING_RULES)
    _tidy(editor, _BEFORE_FLATTENING)
    editor.apply(_UNIT_AXES)
    _tidy(editor, _BEFORE_FLATTENING)
    reduces.merge_siblings(editor)
    editor.apply(propagation.RULES)
    _tidy(editor, _BEFORE_FLATTENING)
    editor.apply(_EMPTIES)
    flattening.flatten(editor)
    editor.apply(_TRIVIAL)
    _tidy(editor, _AFTER_FLATTENING)
    interface.copy_returned_arguments(editor)
    editor.apply(_EMPTIES)
    _tidy(editor, _AFTER_FLATTENING)
    return editor.graph()


def _tidied(graph: Graph) -> Graph:
    editor = Editor(graph)
    _tidy(editor, _AFTER_FLATTENING)
    return editor.graph()


def _for_the_vector_unit(graph: Graph) -> Graph:
    editor = Editor(graph)
    interface.narrow_f64_constants(editor)
    _rewrite(editor, joins.SINKING_RULES)
    editor.apply(_EMPTIES)
    _rewrite(editor, joins.ALIGNING_RULES)
    return editor.graph()


def _in_final_order(graph: Graph) -> Graph:
    editor = Editor(in_breadth_first_order(graph))
    _tidy(editor, _AFTER_FLATTENING)
    _rewrite(editor, transposes.SWAP_RULES)
    return editor.graph()
