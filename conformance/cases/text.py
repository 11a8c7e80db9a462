"""Strings and lookup tables."""

from __future__ import annotations

from functools import partial as p
from math import inf, nan

import tensorflow as tf

from function_case import Function, op
from media import sentence, word
from spec import Case, Input, given, ints, made, normal, texts

S = tf.strings
VALID = [
    "",
    "a",
    " Hello,  World! ",
    "ÀÉÎ straße ǅ İı",
    "ΟΔΟΣ ΣΑΣ",
    "東京 🙂",
    "\t\v x\x1f\n",
    "a\0b",
]
INVALID = [b"\xff", b"a\xc3", b"\xe2\x82x", b"\xed\xa0\x80!", b"\xf0\x9f\x99 A\xc0\xaf", b"\x80B"]
PATTERNS = [
    r"\w+", r"\W", r"\s+", r"\S\b", r"\d", r"[^\w\s]", r"\pL+", r"\P{Greek}", r"\p{^Lu}", r"(?i)É|h",
    r"[[:punct:]]", r"[]a-c[&&~~-]", r"x*", r"", r"^.|.$", r"(?s).\z", r"a{2}|l{2,}|{|o{,1}",
    r"\Q. *\E|\<|\040", r"[\x{1F600}-\x{1F64F}\x41]", r"l+?", r"(?m)^", r"[\d-z]",
    r"\pC", r"[^\p{C}a]", r"l{01}", r"[\pL\pN]{1,300}",
    r'[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']',
]  # fmt: skip


def on_text(name: str, function: Function, invalid: bool = True) -> Case:
    """On sentences, on hard cases, on bytes that are no UTF-8, and on no strings at all."""
    hard = texts([*VALID, *INVALID] if invalid else VALID)
    return op(name, function, made("A", sentence), also=[[hard], [texts([])]])


def marked(strings: tf.Tensor) -> tf.Tensor:
    """NumPy drops the zero bytes that end a string."""
    return S.join([strings, "|"])


def hashes(x: tf.Tensor) -> list[tf.Tensor]:
    """Of each prefix of `x`, since each length has a formula of its own."""
    x = S.substr(tf.fill([300], x), tf.zeros([300], tf.int32), tf.range(300))
    keyed = S.to_hash_bucket_strong(x, 2**62, [7, 2**63 - 1])
    return [S.to_hash_bucket_fast(x, 2**63 - 1), S.to_hash_bucket(x, 2**62 + 1), keyed]


def ngrams(x: tf.Tensor) -> list[tf.Tensor]:
    of = p(S.ngrams, S.split(x))
    short = p(of, preserve_short_sequences=True)
    padded = [of([1, 3], "_", ("<", ">")), of(3, pad_values="·", padding_width=1)]
    return [of(2), *padded, short(4), short(7, pad_values="-", padding_width=1)]


def as_strings(x: tf.Tensor) -> list[tf.Tensor]:
    fills = [S.as_string(x, width=9, fill=fill) for fill in "0 +-"]
    if x.dtype.is_integer:
        return [S.as_string(x), *fills]
    forms = [S.as_string(x, 3, scientific=True), S.as_string(x, shortest=True), S.as_string(x, 0)]
    return [S.as_string(x), S.as_string(x, 2, shortest=True, width=6), *forms, *fills]


def recoded(x: tf.Tensor, encoding: str) -> list[tf.Tensor]:
    other = S.unicode_transcode(x, "UTF-8", encoding)
    points = S.unicode_decode_with_offsets(other, encoding)
    return [marked(other), points, marked(S.unicode_encode(points[0], encoding))]


def table_case(name: str, make: Function, use: Function, *feeds: list[Input]) -> Case:
    """The table is one of the model's objects, and is saved with it."""
    return op(name, use, *feeds[0], also=feeds[1:], resource=make, grad=False)


def filled(table: tf.lookup.StaticHashTable, keys: object, values: object) -> object:
    table.insert(tf.constant(keys, table.key_dtype), tf.constant(values, table.value_dtype))
    return table


def counted_twice(keys: tf.Tensor) -> list[tf.Tensor]:
    """A function that makes a table has an empty one each time that it runs."""

    def count(own: tf.Tensor) -> tf.Tensor:
        table = tf.raw_ops.AnonymousMutableHashTable(key_dtype=tf.string, value_dtype=tf.int32)
        tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=own, values=tf.strings.length(own))
        return tf.raw_ops.LookupTableSizeV2(table_handle=table)

    traced = tf.function(count)
    return [traced(keys), traced(keys + "s")]


def changed(keys: tf.Tensor, values: tf.Tensor, table: tf.lookup.StaticHashTable) -> object:
    before = table.lookup(keys), table.size()
    table.insert(keys[::2], values[::2])
    middle = table.lookup(keys), table.size()
    table.remove(keys[::3])
    return before, middle, table.lookup(keys), table.size()


LOOKUP, MUTABLE = tf.lookup, tf.lookup.experimental
PAIRS = LOOKUP.KeyValueTensorInitializer
NUMBERS = [0, -0.0, 1.5, -2.5, 1234567.89, 1e-5, 1e20, inf, -inf, nan]
KEYS = ["the", "東京", "", "sat"]

# fmt: off
CASES = [
    on_text("string_case", lambda x: [f(S.regex_replace(x, r"\x00", ""), e) for f in (S.lower, S.upper) for e in ("", "utf-8")]),
    on_text("string_strip", S.strip),
    on_text("string_length", lambda x: [S.length(x), S.length(x, unit="UTF8_CHAR")]),
    on_text("string_equal", lambda x: [tf.equal(x, "a"), tf.not_equal(x, x[::-1]), tf.unique(tf.concat([x, S.lower(x)], 0)).idx]),
    on_text("string_split", lambda x: [marked(S.split(x, *a).to_tensor()) for a in [(), (" ",), ("  ",), (None, 1), ("l", 2), (None, 0), ("京",)]]),
    on_text("string_split_v1", lambda x: [tf.compat.v1.string_split(x, " ,", skip_empty=s) for s in (True, False)] + [marked(S.bytes_split(x).values)]),
    op("string_split_nested", S.split, made("a,b", sentence)),
    on_text("string_ngrams", ngrams),
    op("string_ngrams_of_nothing", ngrams, texts(["", " "])),
    on_text("string_sum", lambda x: [x + "é", x[:, None] + x[:2]]),
    on_text("string_join", lambda x: [S.join([x, "·", x[::-1]], ", "), S.join([x])]),
    op("string_join_shapes", lambda x, y: S.join([x, y]), made("2", word), made("2", word), rejects=[[made("2", word), made("3", word)]]),
    op("reduce_join", lambda x: [S.reduce_join(x, a, k, "·") for a in (0, -1, [2, 0], [0, 2], None, []) for k in (False, True)], made("a,b,c", word), also=[[made("2,0,3", word)]]),
    op("segment_join", lambda x, i: S.unsorted_segment_join(x, i, 4, "-"), made("A,b", word), ints("A", 0, 3), also=[[texts([[""], ["a"], [""], ["b"]]), given([1, 1, 1, 1], "i32")]], rejects=[[made("1,1", word), given([4], "i32")]]),
    *(op(f"substr_{unit.lower()}", p(S.substr, unit=unit), texts(["héllo🙂", "東京都市", "abcd"]), given(-3, "i32"), given(2, "i32"), also=[[texts(["héllo", "東京", "abc"]), given([[0], [2]], "i32"), given([[9], [1]], "i32")], [texts([""]), given(0, "i32"), given(-1, "i32")], [texts(["héllo"]), given(1, "i32"), given(-1, "i32")]], rejects=[[texts(["ab"]), given(3, "i32"), given(1, "i32")], [texts(["ab"]), given(-3, "i32"), given(1, "i32")]]) for unit in ("BYTE", "UTF8_CHAR")),
    on_text("regex_replace", lambda x: [S.regex_replace(x, pattern, r"<\0>") for pattern in PATTERNS], invalid=False),
    on_text("regex_replace_invalid", lambda x: [S.regex_replace(x, pattern, "_") for pattern in (r"\w", r"[[:punct:]]", r"\s+", r"\pL")]),
    on_text("regex_groups", lambda x: [S.regex_replace(x, r"(\pL)(\pL)?(?P<n>,)?", r"\2\\\1\3", every) for every in (True, False)]),
    on_text("regex_full_match", lambda x: [S.regex_full_match(x, pattern) for pattern in [*PATTERNS, ".*", "a|a.b", "(?s).*?"]], invalid=False),
    op("regex_given", lambda x, pattern, to: [S.regex_replace(x, pattern, to), S.regex_full_match(x, pattern)], texts(VALID), texts("(l+)|a"), texts(r"[\1]"), rejects=[[texts(VALID), texts(bad), texts("")] for bad in ("(", "[a", r"(a)\1", "a{2,1}")]),
    op("string_hashes", hashes, made("", lambda rng: rng.bytes(300) + b"!")),
    op("fingerprint", lambda x, y: [tf.fingerprint(z) for z in (x, x[:, 0], y)], made("a,b", word), ints("a,b,c", -9, 9, "f32")),
    *(op(f"to_number_{dtype}", p(S.to_number, out_type=dtype), texts(["0", " 12 ", "+7", "2147483647", *more]), also=[[texts([])]], rejects=[[texts(["1", bad])] for bad in ("", "1 2", "é", *worse)], pointwise=True) for dtype, more, worse in [("float32", ["-1.5e3", ".5", "5.", "inf", "-Infinity", "NaN", "1e50", "0x1F"], ["1,5"]), ("float64", ["0.1", "1e-300"], []), ("int32", ["-2147483648"], ["2147483648", "1.0"]), ("int64", ["-9223372036854775808"], ["0x1F"]), ("uint32", ["4294967295"], ["-1"]), ("uint64", ["18446744073709551615"], [])]),
    *(op(f"as_string_{dtype}", as_strings, given(NUMBERS, dtype), also=[[given([], dtype)]]) for dtype in ("f32", "f64")),
    *(op(f"as_string_{dtype}", as_strings, ints("a,b", low, 120, dtype)) for dtype, low in (("i8", -120), ("i64", -(2**62)), ("u16", 0))),
    op("as_string_others", lambda *all: [S.as_string(x) for x in all] + [S.as_string(all[2], width=8)], given([True, False], "bool"), given([1 - 2.5j], "c64"), texts(VALID[:3])),
    op("string_format", lambda x, y, s: [S.format("{} & {}: {}", (x, y, s), summarize=n) for n in (2, -1)] + [S.format("é{}", s[0])], ints("7,2,5", -9, 9), given([0.1, 2, 1 / 3]), texts(["a", "b c", "é'\x01\n\"\x7f"])),
    on_text("unicode_decode", lambda x: [S.unicode_decode_with_offsets(x, "UTF-8", errors, 63, controls) for errors in ("replace", "ignore") for controls in (False, True)]),
    on_text("unicode_split", lambda x: [marked(S.unicode_split(x, "UTF-8").values), S.unicode_decode(x, "latin1"), S.unicode_decode(x, "US-ASCII")]),
    op("unicode_strict", p(S.unicode_decode, input_encoding="utf8", errors="strict"), texts(VALID), rejects=[[texts([bad])] for bad in INVALID]),
    *(on_text(f"unicode_{encoding.lower()}", p(recoded, encoding=encoding)) for encoding in ("UTF-8", "UTF-16-BE", "UTF-32-BE")),
    on_text("unicode_wide_invalid", lambda x: [S.unicode_decode(x, own) for own in ("UTF-16-LE", "UTF-16-BE", "UTF-32-LE")]),
    op("unicode_encode_invalid", lambda x: [S.unicode_encode(x, "UTF-8", errors) for errors in ("replace", "ignore")], given([[65, 0xD800, -1, 0x110000, 0xFFFE, 0xFDD0, 0x1F642]], "i32")),
    op("unicode_script", S.unicode_script, given([-1, 0, 32, 65, 0x300, 0x378, 0x3B1, 0x5D0, 0x3042, 0x6771, 0xAC00, 0xD800, 0x1F642, 0x110000], "i32"), also=[[ints("900", 0, 0x590)]]),

    table_case("table_static", lambda: LOOKUP.StaticHashTable(PAIRS(KEYS, [1.5, 2, 3, 4]), -1), lambda x, t: [t.lookup(x), t.size(), tf.sort(t.export()[1])], [made("a,b", word)], [texts([[""]])], [made("0,2", word)]),
    op("table_for_each_run", counted_twice, made("A", word)),
    table_case("table_anonymous", lambda: LOOKUP.StaticHashTable(PAIRS(tf.constant([3, 5], tf.int64), ["é", "b"]), "?", experimental_is_anonymous=True), lambda x, t: t.lookup(x), [ints("A", 2, 7, "i64")]),
    table_case("table_vocabulary", lambda: LOOKUP.StaticVocabularyTable(PAIRS(KEYS, tf.range(4, dtype=tf.int64)), 5), lambda x, t: t.lookup(S.split(x)), [made("a", sentence)]),
    *(table_case(f"table_mutable_{own}", lambda own=own: filled(MUTABLE.MutableHashTable(tf.string, tf.int64, -1, experimental_is_anonymous=own), KEYS, [1, 2, 3, 4]), changed, [made("40", word), ints("40", 5, 99, "i64")], [texts([]), given([], "i64")]) for own in (False, True)),
    table_case("table_mutable_strings", lambda: filled(MUTABLE.MutableHashTable(tf.int64, tf.string, "?"), [1, 2], ["é", ""]), changed, [ints("300", 0, 200, "i64"), made("300", word)]),
    *(table_case(f"table_mutable_rows_{own}", lambda own=own: filled(MUTABLE.MutableHashTable(tf.string, tf.float32, [0.0, 9], experimental_is_anonymous=own), ["the"], [[1, 2]]), changed, [made("A,b", word), normal("A,b,2")]) for own in (False, True)),
    *(table_case(f"table_dense_{own}", lambda own=own: filled(MUTABLE.DenseHashTable(tf.int64, tf.float32, [0.0, 9], -1, -2, 8, experimental_is_anonymous=own), [3, 11, 19], [[1, 2]] * 3), changed, [ints("60", 0, 40, "i64"), normal("60,2")]) for own in (False, True)),
    table_case("table_dense_export", lambda: filled(MUTABLE.DenseHashTable(tf.string, tf.int64, 0, "-", "--", 4), ["東京"], [7]), lambda x, t: [t.lookup(x), t.export()], [made("A", word)]),
]
# fmt: on
