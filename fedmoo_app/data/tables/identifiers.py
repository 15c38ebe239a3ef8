"""Tells columns that identify people, rows or days from those that describe them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmoo_app.data.readers.cells import is_numeral, normalise_name

# Fewer rows than this can all differ by chance.
TELLING_ROWS = 20


@dataclass
class _Pattern:
    """Compiled at its first use. Together these would add a tenth to every command's start."""

    pattern: str
    flags: int = 0

    def fullmatch(self, text: str) -> re.Match[str] | None:
        return self._compiled.fullmatch(text)

    @cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern, self.flags)


_IDENTIFIER = _Pattern(r"(.*_)?(id|uuid|guid)|id_.*|index|index_level_\d+|unnamed(_1|:_0)")
_CODE_ID = _Pattern(r"(.*_)?(type|category|source|status|disposition)_?id")
_SHORT_NUMBER = _Pattern(r"-?[0-9]{1,4}([.,]0)?")
_MOST_CODES = 64
_NUMBERING = _Pattern(r"(.*(nr|nummer|number|_id)|(.*_)?(no|num|mrn)|.*#)\.?")
_CARERS = "doctor|physician|surgeon|nurse|clinician|consultant|gp|kin|spouse|guardian"
_PEOPLE = (
    "pt|pat|patient|patienten|subject|participant|person|customer|client|user|member|employee|"
    f"student|passenger|provider|mother|father|owner|{_CARERS}"
)
_RECORDS = "case|record|sample|visit|encounter|admission|study|order|account|row"
_ENTITY_ID = _Pattern(rf"({_PEOPLE}|{_RECORDS})id|mrn|ssn")
_WORD_IN_ID = _Pattern(r".*(aid|bid|oid|acid|lipid|fluid|grid|mid|liquid|solid|valid|covid)")
_PERSONS_NAME = _Pattern(
    rf"(.*_)?({_PEOPLE}|first|last|given|family|full|middle|maiden|sur|fore|nick|vor|nach)"
    r"'?s?_?names?|names?|nom|pr[eé]nom|nombre|apellidos?|nome|cognome|initials|фио|фамилия|имя|姓名"
    rf"|(.*_)?(sur)?names?_(of_)?(.*_)?({_PEOPLE})"
)
_PERSONAL = _Pattern(
    rf"{_PEOPLE}|(.*_)?(e_?mail|(tele)?phone|address|street|ssn|mrn|nhs|passport|iban|"
    r"postcode|zip_?code)(_(no|nr|number|code|address|line|\d))*\.?"
    rf"|(.*_)?({_CARERS})|(seen|treated|examined|reviewed|signed|entered|recorded)_by"
)
# By their form alone, "Heart Failure" is a name and C50 a serial number; the heading tells.
# But in doctor_on_ward it is the first word that tells.
_DESCRIPTIVE = _Pattern(
    rf"(?!(.*_)?({_PEOPLE})(_?name)?_(of|at|on|in|for)_)"
    r"(.*_)?(diagnos[ie]s|dx|icd|snomed|atc|disease|condition|procedure|histology|morphology|drug|"
    r"medication|treatment|therapy|organism|species|breed|stage|grade|ward|department|specialty|"
    r"hospital|country|nationality|state|region|city|race|ethnicity|language|education|occupation|"
    r"job|title|role|industry|product|brand|type|category|status|reason|cause)"
    r"(_?(name|code|description|group|\d+))*(_(of|at|on|for)_.*)?"
)
_OUTCOME = _Pattern(r"(.*_)?(labels?|class|target|outcome|result|y)(_?(name|code))?")
_TITLED = _Pattern(r"(Dr|Prof|Mrs?|Ms|Miss|Herr|Frau)\.? [^\W\d_]{2}.*")
_CONTACT = _Pattern(r"[^@\s]+@[^@\s]+\.\w+|\(?\+?(?:[0-9][ ()./-]{0,2}){9,15}")
_RANGE = _Pattern(r"[^\w+]*([1-9][0-9.,]*)(?:[^\w.]+|\W+to\W+)([0-9][0-9.,]*)\W*")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = _Pattern(
    r"(?:[a-z]+day,? )?(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.]) ?\d\d?\2 ?(?:\d\d){1,2}"
    rf"|\d\d?(?:st|nd|rd|th|\.)?[ /-]?{_MONTH}[ ,/-]*(?:\d\d){{1,2}}"
    rf"|{_MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{4}})(?:[t, ]+\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
_PERSONS_NUMBER = _Pattern(rf"({_PEOPLE})_?(nbr|nr|no|num|number|nummer|#)\.?")
_DATE_HEADING = _Pattern(
    r"(?!.*(^|_)(to_date|days|since|until|age|per)(_|$))"
    r"(?!.*(candi|man|vali|soli|liqui|commo|io|[a-z]to)date)"
    r"(.*_)?([a-z]*(date(time)?|timestamp|datum)|date(of[a-z]+|[a-z]+ed)|dt|do[bd]|birthday|fecha)"
    r"\d*(_.*)?"
)
# These head amounts too, so only the serial numbers of recent days count under them.
_TIME_HEADING = _Pattern(
    r"(.*_)?(day|time|when|at|on|born|died|admitted|admission|discharged?|visit|seen|enrolled"
    r"|diagnosed|onset|created|updated|start|end)"
)
_PROBED_VALUES, _LONGEST_PROBED = 1000, 80
# Rating scales such as "Strongly Agree" have up to seven steps.
_TELLING_NAMES = 8
_PLAIN_PEOPLE = "patient|participant|subject|speaker|writer|respondent"
_STUDIED = f"{_PLAIN_PEOPLE}|patienten|pt|pat|subj|usubj|student"
# These may also be whoever entered the row, or another party to it.
_OTHER_PEOPLE = (
    "person|individual|customer|cust|client|user|member|employee|author|donor|child|animal|"
    "household"
)
_NUMBER = r"(no|nr|nbr|num|number|nummer|#)\.?"
_KEY = (
    rf"((id|uid|uuid|guid|identifier|ref|reference|hash|mrn|pseudonym)\.?(_?{_NUMBER})?|{_NUMBER})"
)


def _id_of(nouns: str) -> str:
    return rf"(.*_)?({nouns})\.?_?({_KEY}|code|key)|id_({nouns})"


_STUDIED_ID = (
    rf"{_id_of(_STUDIED)}|(.*_)?(mrn|ssn)(_?{_KEY})?|pid"
    rf"|(.*_)?(nhs|social_?security|(medical|health|med)_?rec(ord)?)_?{_KEY}"
)
_NAME = rf"(.*_)?({_STUDIED}|{_OTHER_PEOPLE})\.?_?name\.?"
PERSONS_ID = _Pattern(f"{_STUDIED_ID}|{_id_of(_OTHER_PEOPLE)}|{_NAME}")
# Such a heading may as well stand above "yes" and "no".
PERSON = _Pattern(f"{_STUDIED}|{_OTHER_PEOPLE}")
SURELY_PERSON = _Pattern(f"{_PLAIN_PEOPLE}|id")
# With few values, such a column is a count or a birth order.
MAYBE_COUNT = _Pattern(rf"(.*_)?(child|member|household|author|employee)_?{_NUMBER}")
_RECORD_IDS = [
    _Pattern(rf"(.*_)?({nouns})\.?_?{_KEY}|id_({nouns})")
    for nouns in ("case|chart", "record|account|registration", "study")
]
_RECORD_ID = _Pattern("|".join(each.pattern for each in _RECORD_IDS))
_OCCASION = (
    "hour|day|week|month|quarter|year|date|time|period|wave|round|cycle|step|frame|visit|session|"
    "trial|item|question"
)
_OCCASION_ID = _Pattern(_id_of(_OCCASION))
_OTHER_KEY = _Pattern(rf".+_{_KEY}|.+(number|nummer|#)|.{(3,)}nr|identifier|hash")
_QUANTITY = _Pattern(
    r"(.*_)?(total|mean|average|avg|max|min|copy|atomic|mass|wave|mach|reynolds|octane)_?(.*_)?"
    + _NUMBER
)
# Headings by how surely they name the subject, the surest first.
_PRECEDENCE = [
    _Pattern(f"{_STUDIED_ID}|{_PLAIN_PEOPLE}"),
    _Pattern(f"{_id_of(_OTHER_PEOPLE)}|{PERSON.pattern}|id|{_RECORD_ID.pattern}"),
    _Pattern(_NAME),
]


def precedence(column: str) -> int:
    """Of identifiers that could name the subject, the lowest is preferred."""
    ranks = (rank for rank, pattern in enumerate(_PRECEDENCE) if pattern.fullmatch(column))
    return next(ranks, len(_PRECEDENCE) + bool(_OCCASION_ID.fullmatch(column)))


def is_record_id(column: str) -> bool:
    return bool(_RECORD_ID.fullmatch(column))


def is_numbering(column: str) -> bool:
    """True for folder_no, but not for week_number or copy_number."""
    is_other = _OCCASION_ID.fullmatch(column) or _QUANTITY.fullmatch(column)
    return bool(_OTHER_KEY.fullmatch(column)) and not (is_other or column.endswith("_id"))


def by_heading(header: Sequence[str], site_columns: Collection[str] = ()) -> str:
    """The column that names each row's subject, going by the headings alone."""
    people = [n for n in header if PERSONS_ID.fullmatch(n) or SURELY_PERSON.fullmatch(n)]
    people = [n for n in people if not (MAYBE_COUNT.fullmatch(n) and "child" in n)]
    # A bare "id" may number the rows, and a bare "subject" may be a topic.
    people.sort(key=lambda name: (not PERSONS_ID.fullmatch(name), precedence(name)))
    others = [name for name in header if name not in site_columns]
    records = (name for pattern in _RECORD_IDS for name in filter(pattern.fullmatch, others))
    return people[0] if people else next(records, "")


def is_plain_identifier(column: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(column))


def is_named_identifier(column: str, spelling: str) -> bool:
    """True for patient_id, PatientID and patientid, but not for amount_paid."""
    words = normalise_name(re.sub("(?<=[a-z])(?=(ID|Id)$)", "_", spelling))
    return any(map(is_plain_identifier, (column, words))) or bool(_ENTITY_ID.fullmatch(column))


def is_code_heading(column: str) -> bool:
    """True for admission_type_id, which may number kinds and not people or records."""
    return bool(_CODE_ID.fullmatch(column))


def are_few_codes(distinct: Collection[str]) -> bool:
    return 0 < len(distinct) <= _MOST_CODES and all(map(_SHORT_NUMBER.fullmatch, distinct))


def is_personal_heading(column: str, spelling: str) -> bool:
    """For a reader that may not look at the values, and so must go by the heading alone."""
    is_personal = _PERSONAL.fullmatch(column) and not _DESCRIPTIVE.fullmatch(column)
    is_named = is_named_identifier(column, spelling) or _PERSONS_NAME.fullmatch(column)
    return bool(is_personal or is_named)


def may_identify(column: str, values: np.ndarray) -> bool:
    """Whether to warn of a numeric column. It stays, since incomes also differ in every row."""
    if (values != np.floor(values)).any() or (distinct := len(np.unique(values))) < TELLING_ROWS:
        return False
    return distinct == len(values) or bool(_NUMBERING.fullmatch(column))


def numbers_people(column: str, values: np.ndarray) -> bool:
    """True for patient_nbr and case_no. With few values, such a column may be a count."""
    is_named = _PERSONS_NUMBER.fullmatch(column) or MAYBE_COUNT.fullmatch(column)
    return bool(is_named or is_record_id(column)) and len(np.unique(values)) >= TELLING_ROWS


def are_serial_dates(column: str, spelling: str, values: np.ndarray) -> np.ndarray:
    """For each number by itself: 20240131, Unix time, or under a heading a count of days."""
    words = normalise_name(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", spelling)) or column
    is_date, is_time = _DATE_HEADING.fullmatch(words), _TIME_HEADING.fullmatch(words)

    def within(low: float, high: float, own: np.ndarray = values) -> np.ndarray:
        return np.asarray((low <= own) & (own <= high))

    def is_day(own: np.ndarray) -> np.ndarray:
        is_dated = within(1, 12, own // 100 % 100) & within(1, 31, own % 100)
        return np.asarray(within(19000101, 21001231, own) & is_dated & (own % 1 == 0))

    found = is_day(values) | is_day(values // 10**6)
    # From 2001 to 2039, or under a heading from 1973; in seconds down to nanoseconds.
    earliest = 1e8 if is_date or is_time else 1e9
    for unit in (1, 1e3, 1e6, 1e9):
        found |= within(earliest * unit, 2.2e9 * unit)
    if is_date:
        # Days since 1900, 1960 or 1970, months such as 202401, and 31012024; but no year.
        found |= within(2200, 80000, abs(values)) | within(190001, 210012)
        found |= within(1011900, 31122100) & within(1900, 2100, values % 10**4)
    return np.asarray(found | (within(32874, 51136) & bool(is_time)))


def counts_rows(column: str, values: np.ndarray, has_exceptions: bool) -> bool:
    """With `has_exceptions`, ages in a short table and columns such as amount_paid do not count."""
    rows = len(values)
    if rows < TELLING_ROWS or (values != np.floor(values)).any() or len(np.unique(values)) < rows:
        return False
    if column.endswith(("id", "_no", "number")) and not (
        has_exceptions and _WORD_IN_ID.fullmatch(column)
    ):
        return True
    could_be_ages = rows < 100 and values.min() > 5 and values.max() < 200
    is_run = np.ptp(values) < 1.4 * rows and len(set(np.sign(np.diff(values)))) == 1
    return bool(np.ptp(values) < 2 * rows and (is_run or not (has_exceptions and could_be_ages)))


def are_dates(distinct: Sequence[str]) -> bool:
    return _mostly([bool(_DATE.fullmatch(value)) for value in _probed(distinct)])


def classes_identify(spelling: str, classes: Sequence[str]) -> bool:
    """Whether a label column holds values that a site would withhold if they were features."""
    column = normalise_name(spelling)
    if len(classes) >= TELLING_ROWS and is_named_identifier(column, spelling):
        return True
    if _OUTCOME.fullmatch(column) or all(map(is_numeral, classes)):
        return _names_people(column, classes)
    return are_dates(classes) or bool(why_identifying(column, classes))


def _names_people(column: str, distinct: Sequence[str]) -> bool:
    """Judged by its heading, except that "First Owner" and "Second Owner" are kinds of owner."""
    count = len(distinct)
    are_kinds = count < _TELLING_NAMES and _mostly(
        [normalise_name(value).endswith(f"_{column}") for value in distinct]
    )
    is_personal = count > 3 and not are_kinds and _PERSONAL.fullmatch(column)
    is_naming = count >= TELLING_ROWS and (column.endswith("name") or _NUMBERING.fullmatch(column))
    is_likely = (is_personal or is_naming) and not _DESCRIPTIVE.fullmatch(column)
    return bool(_PERSONS_NAME.fullmatch(column) or is_likely)


def why_identifying(column: str, distinct: Sequence[str]) -> str:
    """Why a text column seems to identify people, or an empty string if it does not."""
    count, some = len(distinct), _probed(distinct)
    if _names_people(column, distinct):
        return "named like people's names or identifiers"
    if _mostly([bool(_TITLED.fullmatch(value)) for value in some]):
        return "it looks like people's names"
    if _mostly(list(map(_is_range, some))):
        return ""
    if _mostly([bool(_CONTACT.fullmatch(value)) for value in some]):
        return "it looks like e-mail addresses or phone numbers"
    if _DESCRIPTIVE.fullmatch(column):
        return ""
    if count >= _TELLING_NAMES and _mostly(list(map(_is_full_name, some))):
        return "it looks like people's names"
    forms = {re.sub("[0-9]+", "0", value) for value in some}
    is_serial = count >= TELLING_ROWS and len(forms) == 1 and min(forms).count("0") == 1
    are_long_codes = _mostly([len(re.findall("[0-9]", value)) >= 5 for value in some])
    if is_serial or (are_long_codes and count >= _TELLING_NAMES):
        return "it looks like identifiers"
    return ""


def _is_range(value: str) -> bool:
    """As in 10000-19999, [100, 200) or 2024-01."""
    match = _RANGE.fullmatch(value)
    return match is not None and len(match[2]) <= len(match[1]) + 1


def _is_full_name(value: str) -> bool:
    words = [word for word in value.replace(",", " ").split() if not word.islower()]
    is_worded = all(
        word[0].isupper() and re.sub("[-'\u2019.]", "", word).isalpha() for word in words
    )
    return 2 <= len(words) <= 4 and is_worded


def _probed(distinct: Sequence[str]) -> list[str]:
    return [value[:_LONGEST_PROBED] for value in distinct[:: len(distinct) // _PROBED_VALUES + 1]]


def _mostly(verdicts: list[bool]) -> bool:
    return bool(verdicts) and sum(verdicts) >= 0.8 * len(verdicts)
