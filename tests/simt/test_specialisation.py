"""Which launches of a kernel get a program that knows their integer arguments."""

from npujax.runtime.kernels.specialisation import AT_ONCE, FREQUENT, MOST_PROGRAMS, Specialiser


def after_the_first_few():
    """Return a specialiser that has seen several counts, all with a stride of 8."""
    specialiser = Specialiser()
    for count in range(AT_ONCE):
        specialiser.constants_for((count, 8))
    return specialiser


def test_the_first_few_sets_of_values_get_a_program_at_once_and_keep_it():
    specialiser = Specialiser()
    first_few = [(count, 8) for count in range(AT_ONCE)]
    launches = [first_few[0], *first_few]  # one that comes again takes no second place
    assert [specialiser.constants_for(values) for values in launches] == launches
    assert specialiser.constants_for((1000, 8)) == (None, 8)
    assert [specialiser.constants_for(values) for values in first_few] == first_few


def test_only_the_arguments_that_have_ever_varied_are_left_to_run_time():
    specialiser = after_the_first_few()
    launches = [(1000, 8), (0, 16), (1001, 8)]
    expected = [(None, 8), (None, None), (None, None)]
    assert [specialiser.constants_for(values) for values in launches] == expected


def test_a_traced_argument_is_left_to_run_time_beside_the_known_ones():
    assert Specialiser().constants_for((None, 8)) == (None, 8)
    assert after_the_first_few().constants_for((None, 8)) == (None, 8)


def test_values_that_come_often_get_a_program_of_their_own():
    specialiser = after_the_first_few()
    answers = [specialiser.constants_for((1000, 8)) for _ in range(FREQUENT + 1)]
    assert answers == [(None, 8)] * (FREQUENT - 1) + [(1000, 8)] * 2


def test_the_number_of_programs_is_bounded():
    specialiser = Specialiser()
    counts = range(2 * MOST_PROGRAMS)
    programs = {specialiser.constants_for((count,)) for count in counts for _ in range(FREQUENT)}
    assert programs == {(None,), *((count,) for count in range(MOST_PROGRAMS))}


def test_values_that_come_seldom_among_many_others_never_get_a_program():
    specialiser = after_the_first_few()
    counts = range(1000, 6000)
    assert {specialiser.constants_for((count, 8)) for _ in range(FREQUENT) for count in counts} == {(None, 8)}
