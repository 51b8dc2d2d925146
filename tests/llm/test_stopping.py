import random

from tensmith.llm.stopping import StopStrings


def test_text_is_held_only_while_it_could_become_a_stop_string():
    stops = StopStrings(["END"])
    assert [stops.add(piece) for piece in ["a E", "N", "E", "x EN"]] == ["a ", "", "EN", "Ex "]
    assert stops.flush() == "EN" and not stops.found


def test_any_pieces_give_the_text_before_the_first_stop_string():
    rng = random.Random(0)

    def word(least, most):
        return "".join(rng.choices("abc", k=rng.randint(least, most)))

    for _ in range(2000):
        strings = [word(1, 5) for _ in range(rng.randrange(3))]
        stops, seen, given = StopStrings(strings), "", ""
        while len(seen) < 20 and not stops.found:
            assert not any(string in seen for string in strings)
            seen += (piece := word(0, 4))
            given += stops.add(piece)
        starts = [seen.index(string) for string in strings if string in seen]
        assert given + stops.flush() == seen[: min(starts, default=None)] and stops.found == bool(starts)
