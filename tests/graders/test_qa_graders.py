import pytest

from marsjax import grade_exact, grade_f1
from tests.support.commands import CASES, read_rows


@pytest.mark.parametrize(
    ("response", "reference", "exact", "f1"),
    [
        ("The  Eiffel Tower.", "eiffel tower", True, 1),
        ("Sao Paulo", ["Rio", "São Paulo"], True, 1),
        ("U.S.A.", "USA", True, 1),
        ("1,200", "1200", True, 1),
        ("north-west", "north west", True, 1),
        ("A", "a", True, 1),
        ("salt and pepper", "Salt and Pepper", True, 1),
        ("J.K. Rowling", "J. K. Rowling", True, 1),
        ("∞", "∞", True, 1),
        ("old Lake Geneva", "Lake Geneva", False, 0.8),
        ("Hepatitis", "Hepatitis A", False, 2 / 3),
        (".5", "5", False, 0),
        ("C#", ["C++", "C"], False, 0),
        ("काम", "कीमा", False, 0),
        ("yes no", "yes", False, 0),
        ("1990 1991", "1990", False, 0),
        ("Geneva", ["Lake Geneva", "Geneva city centre"], False, 2 / 3),
        ("-5", "5", False, 0),
        ("1.5", "15", False, 0),
        ("", "", False, 0),
        ("the", "a", False, 0),
        ("Paris, Rome", "Paris", False, 0),
        ("New York or Rome", "New York", False, 0),
        ("Paris/Rome", "Paris", False, 0),
        ("Paris Rome Oslo", "Paris", False, 0),
        ("n^2+n", "n^2 + n", True, 1),
        ("**Paris**", "Paris", True, 1),
        ("1990 - 1995", "1990-1995", True, 1),
        ("$5", "5", True, 1),
        ("東京 タワー", "東京タワー", True, 1),
        ("мой", "мои", False, 0),
        ("ёж", "еж", True, 1),
        ("-x", "x", False, 0),
        ("€5", "$5", False, 0),
        ("1/3", "1/2", False, 0),
        ("n^2 - n", "n^2 + n", False, 0),
        ("The 2019/20", "2019-20", True, 1),
        ("12/25/1990", "12-25-1990", True, 1),
        ("a ½ cup", "1/2 cup", True, 1),
        ("an A+", "A+", True, 1),
        ("*Apollo 13* (1995)", "Apollo 13 (1995)", True, 1),
        ("C# 7", "C 7", False, 0),
        ("in the united states", "united states", False, 0.8),
        pytest.param("Paris " + "=" * 50_000, "Paris", True, 1, id="a rule"),
    ],
)
def test_scores(response, reference, exact, f1):
    assert grade_exact(response, reference) is exact
    assert grade_f1(response, reference) == pytest.approx(f1)


@pytest.mark.parametrize("case", read_rows(CASES / "grading_exact.jsonl"))
def test_the_cases(case):
    assert grade_exact(case["response"], case["reference"]) is case["correct"]


def test_no_two_formulas_are_the_same():
    formulas = "x+1 x-1 x*1 x/1 x^1 x<1 x>1 x<=1 x=1 (x+1)^2 x+1^2 a+b a-b +b 1/2 1-2".split()
    assert [(a, b) for a in formulas for b in formulas if grade_exact(a, b) != (a == b)] == []


@pytest.mark.parametrize(
    ("hedge", "guesses"),
    [
        ("July 4 1776 1777", ["July 4 1776", "July 4 1777"]),
        ("June July 4 1776", ["July 4 1776", "June 4 1776"]),
        ("lake of the blue green heron", ["lake of the blue heron", "lake of the green heron"]),
        ("Old Mill Farm Lane", ["Old Mill Lane", "Old Farm Lane"]),
    ],
)
def test_two_candidates_earn_no_more_than_a_guess_between_them(hedge, guesses):
    right = guesses[0]
    assert grade_f1(hedge, right) <= sum(grade_f1(guess, right) for guess in guesses) / 2
