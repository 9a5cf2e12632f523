"""What tools and people write in place of a missing value. The more a column could mean a word, the fewer count."""

# As pandas, databases and spreadsheets write them where a join found nothing.
_NULLS = ("nan", "NaN", "<NA>", "NULL", "\\N", "#N/A")
_FORMULA_ERRORS = ("#REF!", "#NAME?", "#VALUE!")
_RARER_NULLS = (
    *("-nan", "(null)", "<null>", "(blank)", "<missing>", "(empty)", "1.#qnan", "unlabeled", "unlabelled"),
    *("#na", "#null!", "#div/0!", "#num!", "#n/a n/a", "#nv"),
)
# People also name classes so.
_WORDS = ("na", "n/a", "none", "-", "--", "?")
_RARER_WORDS = ("n.a.", "nat", "nil", "undefined", "missing", ".")
_SENTINELS = ("-1", "-1.0", "-99", "-100", "-999", "-9999")

MISSING_TEXTS = (*_NULLS, *_FORMULA_ERRORS)  # in just these spellings; the rest are in lower case
MISSING_NUMBERS = {word.lower() for word in ("", *_NULLS, *_WORDS)}
MISSING_LISTS = {"", "nan", "null", "none"}
NEVER_CLASSES = {word.lower() for word in (*_NULLS, *_FORMULA_ERRORS, *_RARER_NULLS)}
PLACEHOLDERS = NEVER_CLASSES | {*_WORDS, *_RARER_WORDS, *_SENTINELS}
