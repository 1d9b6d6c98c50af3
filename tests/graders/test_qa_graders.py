import pytest

from marsjax import grade_exact, grade_f1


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
    ],
)
def test_scores(response, reference, exact, f1):
    assert grade_exact(response, reference) is exact
    assert grade_f1(response, reference) == pytest.approx(f1)
