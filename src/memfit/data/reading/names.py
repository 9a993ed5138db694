"""The column names that data sets use. Case, spaces and punctuation never matter."""

import re
import unicodedata
from functools import lru_cache


@lru_cache(maxsize=4096)
def key(name: object) -> str:
    """The same for ` Answer start` and `answer_start`. A dot stays, since it leads into a nested object."""
    return re.sub(r"[^\w.]|_", "", unicodedata.normalize("NFKC", str(name)).casefold())


def _keys(names: str) -> tuple[str, ...]:
    return tuple(key(name) for name in names.split())


def _pairs(names: str) -> tuple[tuple[str, str], ...]:
    return tuple((key(first), key(second)) for first, second in (pair.split("/") for pair in names.split()))


# In each of these the first name wins over the rest, and any two of the rest are ambiguous.
TEXT = _keys(
    "text texts sentence content document article review review_text body comment comment_text tweet message sms "
    "utterance phrase passage paragraph story code"
)
LABEL = _keys(
    "label labels gold_label class category target sentiment polarity intent topic emotion is_duplicate quality "
    "rating stars score fine_label coarse_label"
)
MESSAGES = _keys("messages conversations conversation chat dialog dialogue turns")
IMAGE = _keys("image img file_name image_path path file picture photo")
QUESTION = _keys("question query")
CONTEXT = _keys("context passage paragraph document story")
ANSWERS = _keys("answers answer answer_text answers.text")
ANSWER_START = _keys("answer_start answer_starts answers.answer_start start")
SYSTEM = _keys("system system_prompt")
ANY_SYSTEM = (*SYSTEM, *_keys("system_message system_instruction"))
SPLIT = _keys("split set subset partition")
HISTORY = _keys("history chat_history conversation_history")
TEMPLATE_ARGUMENTS = {"tools": "tools", "functions": "tools", "documents": "documents"}
"""Columns that chat templates take, with their names there."""

TEXT_PAIRS = _pairs(
    "sentence1/sentence2 premise/hypothesis question1/question2 question/sentence question/passage text1/text2 "
    "text_a/text_b sentence_a/sentence_b text/text_pair text/pair #1_string/#2_string query/passage"
)
SOURCES_AND_TARGETS = _pairs(
    "prompt/completion prompt/response prompt/answer prompt/output instruction/output instruction/response "
    "instruction/answer instruction/completion question/answer question/response query/response query/answer "
    "problem/solution user/assistant source/target src/tgt src/trg source_text/target_text input/output input/target "
    "inputs/targets input_text/target_text input_text/output_text"
)
# To a language model these are documents, unless flags say otherwise or there is no plain text column.
DOCUMENTS_AND_SUMMARIES = _pairs(
    "article/summary article/highlights article/abstract document/summary text/summary dialogue/summary "
    "report/summary content/summary source/summary text/target source/translation text/translation"
)
FURTHER_INPUT = _keys("input context")
"""Beside an instruction or a question, as in Alpaca and Dolly."""
ROW_NUMBERS = ("", *_keys("id idx index row uid guid unnamed:0 __index_level_0__"))

KNOWN = frozenset(
    {*TEXT, *LABEL, *MESSAGES, *IMAGE, *QUESTION, *CONTEXT, *ANSWERS, *ANSWER_START, *SYSTEM, *ROW_NUMBERS[1:]}
    | {name for pair in (*TEXT_PAIRS, *SOURCES_AND_TARGETS, *DOCUMENTS_AND_SUMMARIES) for name in pair}
)
