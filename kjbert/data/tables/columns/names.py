"""Common column names, as sets of `name_key` values."""

import re
import unicodedata


def name_key(name: str) -> str:
    """Normalize a column name by removing its case, spaces and punctuation."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip(" \ufeff")
    return re.sub(r"[\s_\-.:#\ufeff]+", "", folded) or folded


def _keys(words: str) -> frozenset[str]:
    return frozenset(map(name_key, words.split()))


TEXT = _keys(
    "text texts sentence sentences review comment content body message tweet utterance document "
    "description question query title headline subject summary abstract feedback input prompt "
    "review_text comment_text tweet_text message_text full_text phrase post sms "
    "texte texto testo tekst satz текст 文本 内容 评论 句子 テキスト 本文 텍스트"
)
_PAIR_NAMES = (
    "sentence1+sentence2 sentence_a+sentence_b text1+text2 text_a+text_b text+text_pair "
    "premise+hypothesis question1+question2 question+sentence question+passage query+passage "
    "query+document 1_string+2_string text+hypothesis sentence+hypothesis text+text2 text+text_b "
    "sent1+sent2 claim+evidence"
)
PAIRS = tuple(tuple(map(name_key, pair.split("+"))) for pair in _PAIR_NAMES.split())
QUERY = _keys("query queries search_query query_text question")  # the first text of a pair
WORD = _keys("word words token tokens form text char character wort mot palabra слово 字 词")
PLAIN_LABEL = _keys("label labels gold_label")
LABEL = PLAIN_LABEL | _keys(
    "class classes category categories target y sentiment polarity intent topic topics tag tags "
    "score rating stars similarity emotion priority quality is_duplicate label_name label_text "
    "kategorie klasse catégorie classe étiquette categoría categoria etiqueta метка класс "
    "标签 类别 情感 分类 ラベル 레이블"
)
SUBJECT = _keys("target topic topics")  # these may name a text's subject, not its label
OUTER_LABEL = PLAIN_LABEL | _keys("annotations cats")  # JSON objects that contain labels
INNER_LABEL = LABEL | _keys("name value choices")
EXAMPLES = _keys("text texts sentences patterns examples utterances samples phrases questions")
# An annotator's verdicts on the label in the same row. Prodigy writes the first three.
VERDICTS = frozenset(("accept", "reject", "ignore", "unanswered", "disputed"))
PLAIN_ID = _keys("id idx index guid uuid uid # row row_id no nr key pair_id unnamed:0")
TOTALS = ("total", "totals", "sum", "grand total")
KNOWN = TEXT | LABEL | PLAIN_ID | {"anchor", *(name for pair in PAIRS for name in pair)}


def is_label_id(name: str) -> bool:
    """Return whether a name such as `label_id` or `categoryId` stands for the numbers of labels."""
    stem = re.sub(r"^id|(id|idx|index|no|nr|number|key|code)$", "", name_key(name))
    return stem in LABEL and name_key(name) not in LABEL


def is_tag_name(key: str) -> bool:
    """Return whether the `name_key` of a column suggests a tag for each word."""
    return re.search(r"(tags?|labels?|slots?)$|^(ner?|[ux]?pos|bio|iob2?|entity)$", key) is not None


def is_id_name(name: str) -> bool:
    """Return whether a column name such as `id` or `ticket_id` suggests identifiers."""
    ending = r"(?i:[\s_\-.#](?:id|uuid|guid|no|nr|number|key))$|[a-z](?:Id|ID)$|^(?i:id)[\s_\-]"
    return name_key(name) in PLAIN_ID or re.search(ending, name.strip()) is not None
