import pickle
import subprocess
import sys
from itertools import groupby

import pytest
import tokenizers
import torch
import transformers

import feeds
from feeds.stages.tokenize_chat import TokenizeChat
from tests.hub import CHAT_MODEL, downloaded
from tests.reading import rows


def chat(*contents, first="user"):
    roles = ["user", "assistant"] * len(contents)
    said = zip(roles[first != "user" :], contents, strict=False)
    return [{"role": role, "content": content} for role, content in said]


CHATS = [
    chat("Hi", "Hi"),
    [{"role": "system", "content": "Be brief."}, *chat("2 + 2?", " 4 ", "In 日本語?", "四 🙂")],
    chat("Hello there.", "Who is it?", "Me.", first="assistant"),
    chat("Name a fruit.", "A pear, which is green.", "Thanks"),
]
ANSWERS = [["Hi"], [" 4 ", "四 🙂"], ["Hello there.", "Me."], ["A pear, which is green."]]

TURNS = "{% for m in messages %}<s>{{ m.role }}:BODY\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<s>assistant:{% endif %}"
PLAIN = TURNS.replace("BODY", "{{ m.content }}</s>") + PROMPT
MARKED = (
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}"
)
TEMPLATES = {
    "plain": PLAIN,
    "marked": TURNS.replace("BODY", MARKED),
    "prompting a thought": PLAIN.replace("assistant:", "assistant:[think]"),
}


def of_bytes(template):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@pytest.fixture(scope="module")
def real():
    folder = downloaded(CHAT_MODEL, "tokenizer.json", "tokenizer_config.json")
    return transformers.AutoTokenizer.from_pretrained(folder)


def learnt(tokenizer, chats):
    """The texts that have labels, once the ids are known to be the template's."""
    batch = feeds.from_columns({"chat": chats}).tokenize_chat("chat", tokenizer).peek()
    assert list(batch) == ["input_ids", "labels"]
    found = []
    for messages, ids, labels in zip(chats, *batch.values(), strict=True):
        assert ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
        assert ((labels == ids) | (labels == -100)).all()
        runs = groupby(labels.tolist(), lambda label: label != -100)
        found.append([tokenizer.decode(list(run)) for is_learnt, run in runs if is_learnt])
    return found


@pytest.mark.parametrize("name", TEMPLATES)
def test_labels_are_the_answers_with_the_token_that_ends_them(name):
    expected = [[answer + "</s>" for answer in answers] for answers in ANSWERS]
    assert learnt(of_bytes(TEMPLATES[name]), CHATS) == expected


def test_a_template_may_write_the_last_answer_in_another_way():
    last = "{% if loop.last and m.role == 'assistant' %}[think]{% endif %}{{ m.content }}</s>"
    tokenizer = of_bytes(TURNS.replace("BODY", last) + PROMPT)
    assert learnt(tokenizer, [chat("a", "b", "c", "d")]) == [["b</s>", "[think]d</s>"]]


def test_a_real_template_gives_its_own_ids(real):
    chats = [CHATS[0], *CHATS[2:]]
    expected = [[a + "<|im_end|>" for a in answers] for answers in [ANSWERS[0], *ANSWERS[2:]]]
    assert learnt(real, chats) == expected


def test_other_fields_of_a_message_reach_the_template():
    body = "{{ m.content }}{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}</s>"
    calls = [{"role": "assistant", "tool_calls": [{"arguments": {key: 1}}]} for key in "ab"]
    chats = [[*chat("Go"), call] for call in calls]
    assert learnt(of_bytes(TURNS.replace("BODY", body) + PROMPT), chats) == [
        ['[{"arguments": {"a": 1}}]</s>'],
        ['[{"arguments": {"b": 1}}]</s>'],
    ]


def test_it_works_from_parquet_and_after_pickling(tmp_path):
    feeds.from_columns({"chat": [[], *CHATS], "id": range(5)}).write_parquet(tmp_path, local=True)
    tokenizer = of_bytes(PLAIN)
    feed = pickle.loads(pickle.dumps(feeds.read_parquet(tmp_path).tokenize_chat("chat", tokenizer)))
    assert rows(feed, "input_ids") == [[], *tokenizer.apply_chat_template(CHATS)["input_ids"]]
    assert rows(feed.select("id"), "id") == list(range(5))


def test_a_state_knows_the_template():
    assert len({str(TokenizeChat("chat", of_bytes(one))) for one in TEMPLATES.values()}) == 3


def test_conversations_with_nothing_to_learn_are_warned_of():
    feed = feeds.from_columns({"chat": [chat("Hi")]}).tokenize_chat("chat", of_bytes(PLAIN))
    with pytest.warns(feeds.FeedWarning, match="all their labels are -100"):
        assert set(rows(feed, "labels")[0]) == {-100}


@pytest.mark.parametrize(
    ("data", "template", "error", "message"),
    [
        (["Hi"], PLAIN, feeds.RecipeError, "'chat' is string"),
        ([[{"from": "human", "value": "Hi"}]], PLAIN, feeds.RecipeError, "rename the fields"),
        (CHATS, None, feeds.RecipeError, "no chat template"),
        ([chat("Hi", None)], PLAIN, feeds.DataError, "null role or content"),
        (CHATS, "{{ raise_exception('No!') }}", feeds.DataError, "column 'chat'.* raised .*No!"),
        (CHATS, "{{ messages | length }}" + PLAIN, feeds.DataError, "endgeneration"),
    ],
)
def test_what_it_cannot_label_is_refused(data, template, error, message):
    with pytest.raises(error, match=message):
        feeds.from_columns({"chat": data}).tokenize_chat("chat", of_bytes(template)).peek()


@pytest.mark.slow
def test_the_loss_of_a_packed_batch_is_that_of_its_conversations_one_by_one(real):
    folder = downloaded(CHAT_MODEL, "model.safetensors", "config.json")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    chats = feeds.from_columns({"chat": CHATS}).tokenize_chat("chat", real)
    packed = chats.pack(["input_ids", "labels"], 128, split=False, value={"labels": -100}).peek()
    assert len(packed["labels"]) < len(CHATS)
    assert not packed["input_ids_mask"].all()

    @torch.no_grad()
    def summed_loss(ids, labels, **more):
        mean = model(input_ids=ids, labels=labels, use_cache=False, **more).loss
        return float(mean * (labels != -100).sum())

    alone = sum(summed_loss(i[None], t[None]) for i, t in zip(*chats.peek().values(), strict=True))
    ids, labels = packed["input_ids"], packed["labels"]
    positions = packed["input_ids_position"]
    assert summed_loss(ids, labels, position_ids=positions) == pytest.approx(alone, rel=1e-4)
    assert summed_loss(ids, labels) != pytest.approx(alone, rel=1e-2)


@pytest.mark.slow
def test_a_real_tokenizer_needs_no_transformers_in_a_task(real):
    texts = ["Hello, wörld<|im_end|>", " 日本語\n\n"]
    stage = feeds.stages.Tokenize("text", real)
    code = (
        "import pickle, sys; made = pickle.load(sys.stdin.buffer)({'text': sys.argv[1:]}); "
        "print([ids.tolist() for ids in made['text']], 'transformers' in sys.modules)"
    )
    command = [sys.executable, "-c", code, *texts]
    said = subprocess.run(command, input=pickle.dumps(stage), capture_output=True, check=True)
    assert said.stdout.decode() == f"{real(texts)['input_ids']} False\n"
