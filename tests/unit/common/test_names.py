"""Matching class names that differ in case."""

import pytest

from lifelane.common.names import ClassSpellings, resolve_names, resolve_renames


@pytest.mark.parametrize(
    ("name_lists", "names", "expected"),
    [
        ([], ["Car", "car ", "CAR"], ["Car", "Car", "Car"]),
        ([["bus"], ["Bus"]], ["BUS"], ["bus"]),
        ([["Co"], ["CO", "Co"]], ["CO", "Co"], ["CO", "Co"]),
        ([["K"]], ["k", "K"], ["k", "K"]),
    ],
)
def test_case_is_significant_only_for_letters_and_names_listed_apart(name_lists, names, expected):
    assert list(map(ClassSpellings(*name_lists).resolve_name, names)) == expected


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({"k": "pawn"}, ["K", "pawn", "Rook"]),
        ({"k": "K"}, ["K", "K", "Rook"]),
        ({"rook": "K"}, ["K", "k", "K"]),
        ({"K": "ROOK"}, ["Rook", "k", "Rook"]),
    ],
)
def test_rename_prefers_exact_match(rename, expected):
    assert list(resolve_renames(rename, ["K", "k", "Rook"]).values()) == expected


def test_parameter_can_select_both_case_variants():
    assert resolve_names(["K", "k", "rook"], ["K", "k", "Rook"], "p") == ["K", "k", "Rook"]
