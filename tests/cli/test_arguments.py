import pytest

from marl_wrappers.cli.arguments import read_keywords, read_wrappers


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-3", 0.001),
        ("007", 7),
        ("-inf", -float("inf")),
        ("false", False),
        ("None", None),
        ("'3'", "3"),
        ("(1, 2)", (1, 2)),
        ('{"a": [true]}', {"a": [True]}),
        ("rgb_array", "rgb_array"),
        ("a=b", "a=b"),
        ("", ""),
        ("0_10", 10),
        ("1:30", "1:30"),
        ("2024-10-10", "2024-10-10"),
        ("1#2", "1#2"),
        ("['#']", ["#"]),
        ("2**8", "2**8"),
        ("print('ran')", "print('ran')"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_values_are_literals_or_text(text, expected):
    assert repr(read_keywords("--set", [f"key={text}"])) == repr({"key": expected})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ClipReward", ("ClipReward", {})),
        ("FrameStack:n=4", ("FrameStack", {"n": 4})),
        ("A:low=[0, 1], high=2,text='a,b=c'", ("A", {"low": [0, 1], "high": 2, "text": "a,b=c"})),
        ("my.module:wrap", ("my.module:wrap", {})),
        ("my.module:wrap:place=a:b", ("my.module:wrap", {"place": "a:b"})),
    ],
)
def test_wrappers_split_into_name_and_arguments(text, expected):
    assert read_wrappers([text]) == [expected]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["key=0,5"], "without commas"),
        (["key=1,000"], "in brackets"),
        (["key=1", "key=2"], "twice"),
    ],
)
def test_a_value_that_may_be_meant_otherwise_is_refused(pairs, message):
    with pytest.raises(ValueError, match=message):
        read_keywords("--set", pairs)


def test_commas_are_taken_in_brackets_and_in_quotes():
    assert read_keywords("--set", ["a=(0,5)", "b='0,5'"]) == {"a": (0, 5), "b": "0,5"}
