import json
import os
import re
import subprocess
import sys
import unicodedata

import pytest

from refine3d.harness.data.prompts import SHIPPED, class_prompts, key, read_prompts
from refine3d.harness.errors import UserError
from refine3d.prompts import generate
from refine3d.prompts.generate import Options
from tests.conftest import ROOT

LISTS = {
    "demo": 10,
    "modelnet40": 40,
    "omniobject3d": 216,
    "pointda": 10,
    "scanobjectnn": 15,
    "shapenet": 55,
    "sim2real": 13,
}

# A WordNet in miniature: (group, words with their counts, is it a named individual). Earlier senses are more usual.
SENSES = [
    ("person", "crane", True),
    ("artifact", "sofa couch lounge Chesterfield", False),
    ("artifact", "machine", False),
    ("artifact", "car:70 auto machine", False),
    ("artifact", "car:2 railcar", False),
    ("artifact", "plant:63 works", False),
    ("Tops", "plant:37 flora", False),
    ("artifact", "binder:2 reaper", False),
    ("artifact", "binder folder", False),
    ("communication", "poster placard", False),
    ("animal", "poster post_horse", False),
    ("artifact", "crane derrick", False),
    ("artifact", "trash_can a b c d e f g h", False),
]


def template(*names):
    return [f"A 3D point cloud of a {name}" for name in names]


def write_wordnet(root):
    """Write SENSES in WordNet's own file format, for the real nltk to read."""
    folder = root / "corpora" / "wordnet"
    folder.mkdir(parents=True)
    groups = sorted({group for group, _, _ in SENSES})
    data, index, counts = "", {}, []
    for group, words, instance in SENSES:
        offset, number = f"{len(data):08d}", f"{groups.index(group):02d}"
        entries = []
        for word, _, count in (word.partition(":") for word in words.split()):
            senses = index.setdefault(word.lower(), [])
            entries.append(f"{word} {len(senses)}")
            counts.append(f"{word.lower()}%1:{number}:{len(senses):02d}:: 1 {count or 0}\n")
            senses.append(offset)
        pointers = f"001 @i {offset} n 0000" if instance else "000"
        data += f"{offset} {number} n {len(entries):02x} {' '.join(entries)} {pointers} | sense of {entries[-1][:-2]}\n"
    empty = [name for pos in ("adj", "adv", "noun", "verb") for name in (f"index.{pos}", f"data.{pos}", f"{pos}.exc")]
    files = dict.fromkeys([*empty, "index.sense"], "") | {
        "lexnames": "".join(f"{number} noun.{group} 1\n" for number, group in enumerate(groups)),
        "data.noun": data,
        "index.noun": "".join(f"{word} n {len(at)} 0 {len(at)} 0 {' '.join(at)}\n" for word, at in index.items()),
        "cntlist.rev": "".join(sorted(counts)),
    }
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())


@pytest.fixture(autouse=True)
def nltk_data(tmp_path, monkeypatch):
    """An empty folder that is nltk's whole search path, whatever this machine has installed."""
    nltk = pytest.importorskip("nltk")
    folder = tmp_path / "nltk_data"
    monkeypatch.setenv("REFINE3D_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NLTK_DATA", str(folder))
    monkeypatch.setattr(nltk.data, "path", [str(folder)])
    yield folder
    nltk.corpus.wordnet._unload()


@pytest.fixture
def wordnet(nltk_data):
    write_wordnet(nltk_data)


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


# Shipped lists


@pytest.mark.parametrize(("shipped", "count"), LISTS.items())
def test_each_class_has_seven_sentences_about_itself(shipped, count):
    prompts = read_prompts(SHIPPED / f"{shipped}.json")
    assert len(prompts) == count
    assert class_prompts(list(prompts), shipped) == list(prompts.values())
    sentences = [sentence for group in prompts.values() for sentence in group]
    assert len(set(sentences)) == len(sentences) == 7 * count

    names = {key(name).replace(" ", ""): name for name in prompts}
    for name, group in prompts.items():
        assert key(name).replace(" ", "") in key(group[0]).replace(" ", "")
        for sentence in group:
            subject = re.fullmatch(r"A 3D point cloud of (?:an? )?(.+?)(?: (?:with|on|in|for) .+)?", sentence)[1]
            assert names.get(key(subject).replace(" ", ""), name) == name, sentence


def test_lvis_starts_from_each_name_and_borrows_no_other():
    prompts = read_prompts(SHIPPED / "lvis.json")
    own = [group[0] for group in class_prompts(list(prompts), None, "template")]
    assert len(own) == 1156
    assert [group[0] for group in prompts.values()] == own
    assert not set(own) & {sentence for group in prompts.values() for sentence in group[1:]}


def test_generated_list_covers_modelnet40(capsys):
    classes = list(read_prompts(SHIPPED / "modelnet40.json"))
    prompts = class_prompts(classes, "modelnet40", str(SHIPPED / "modelnet40-smollm2.json"))
    assert [len(group) for group in prompts] == [7] * 40
    assert capsys.readouterr().err == ""


def test_shipped_sentences_follow_the_order_and_spelling_asked_for():
    shipped = read_prompts(SHIPPED / "modelnet40.json")
    prompts = class_prompts(["TV Stand", "gizmo", "bed"], "modelnet40")
    assert prompts == [shipped["tv_stand"], template("gizmo"), shipped["bed"]]


# The template and WordNet


def test_template_keeps_names_as_written(wordnet):
    prompts = class_prompts(["sofa", "toast_(food)", "{0} {x}", "Cafe\u0301 Table"], "modelnet40", "template")
    assert prompts == [template("sofa"), template("toast (food)"), template("{0} {x}"), template("Café Table")]


@pytest.mark.parametrize("source", ["shipped", "wordnet"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        pytest.param("Sofa", "Sofa,couch,lounge", id="one sense, without proper names"),
        pytest.param("sofas", "sofas,sofa,couch,lounge", id="plural"),
        pytest.param("car", "car,auto", id="a dominant sense, without words that usually mean something else"),
        pytest.param("plant", "plant", id="two usual senses"),
        pytest.param("binder", "binder", id="too few uses to tell"),
        pytest.param("poster", "poster", id="usually not a physical thing"),
        pytest.param("crane", "crane,derrick", id="a namesake is no sense"),
        pytest.param("Trash can", "Trash can,a,b,c,d,e,f", id="at most seven"),
        pytest.param("sofa_(toy)", "sofa (toy)", id="qualified"),
        pytest.param("{é}/..", "{é}/..", id="unknown"),
    ],
)
def test_synonyms_only_of_a_clear_sense(wordnet, source, name, expected):
    assert class_prompts([name], None, source) == [template(*expected.split(","))]


def test_synonym_that_names_another_class_is_dropped_even_from_the_cache(wordnet):
    assert class_prompts(["sofa"], None) == [template("sofa", "couch", "lounge")]
    assert class_prompts(["sofa", "Couch"], None)[0] == template("sofa", "lounge")
    assert class_prompts(["sofa", "lounge_(room)"], None)[0] == template("sofa", "couch")


@pytest.mark.parametrize("missing", ["data", "nltk"])
def test_without_wordnet(missing, nltk_data, monkeypatch):
    if missing == "nltk":
        write_wordnet(nltk_data)
        monkeypatch.setitem(sys.modules, "nltk", None)
    assert class_prompts(["sofa"], None) == [template("sofa")]
    with pytest.raises(UserError, match=r"nltk\.downloader wordnet"):
        class_prompts(["sofa"], None, "wordnet")


def test_interrupted_wordnet_download(nltk_data):
    (nltk_data / "corpora").mkdir(parents=True)
    (nltk_data / "corpora" / "wordnet.zip").write_bytes(b"PK")
    with pytest.raises(UserError, match="damaged"):
        class_prompts(["sofa"], None)


def test_warm_lookup_imports_no_nltk_and_notices_a_download(nltk_data, monkeypatch):
    def lookup():
        """Look up as a process does that has yet to import nltk."""
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, "nltk")
            patch.setattr(os, "access", lambda path, _: path.is_relative_to(nltk_data) and path.exists())
            prompts = class_prompts(["sofa"], None)
            assert "nltk" not in sys.modules
        return prompts

    assert lookup() == [template("sofa")]
    write_wordnet(nltk_data)
    assert class_prompts(["sofa"], None) == lookup() == [template("sofa", "couch", "lounge")]


def test_wordnet_is_looked_for_where_nltk_looks():
    result = python(
        "-c",
        "from pathlib import Path; from refine3d.harness.data.wordnet import search_path; ours = search_path();"
        "import nltk; assert list(map(Path, ours)) == list(map(Path, nltk.data.path)), nltk.data.path",
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("damage", [lambda _: b"", lambda _: b"7", lambda text: text.replace(b"couch", b"pouch")])
def test_a_damaged_cache_entry_is_computed_again(wordnet, tmp_path, damage):
    class_prompts(["sofa"], None)
    [entry] = (tmp_path / "cache/digests").iterdir()
    good = entry.read_bytes()
    entry.write_bytes(damage(good))
    assert class_prompts(["sofa"], None) == [template("sofa", "couch", "lounge")]
    assert entry.read_bytes() == good


def test_synonyms_need_no_cache_that_can_be_written(wordnet, tmp_path):
    (tmp_path / "cache").touch()
    assert class_prompts(["sofa"], None) == [template("sofa", "couch", "lounge")]


# A user's file


def test_user_file_matches_loosely_and_falls_back(wordnet, tmp_path, capsys):
    path = tmp_path / "mine.json"
    text = json.dumps({"CAFÉ table": "one {}", "bed": ["x"] * 9, "unused": "y"}, ensure_ascii=False)
    path.write_text(text, encoding="utf-8-sig")
    prompts = class_prompts(["bed", "car", unicodedata.normalize("NFD", "café_Table")], "modelnet40", str(path))
    assert prompts == [["x"] * 9, template("car", "auto"), ["one {}"]]
    out, err = capsys.readouterr()
    assert out == "" and err == f"{path} has no prompts for car; using the template there.\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "shipped, template or wordnet"),
        (b"", "Expecting value"),
        (b'{"bed": "x",}', "line 1"),
        (b'{"b\xe9d": "x"}', "utf-8"),
        (b'[["bed", "x"]]', "not a JSON object"),
        (b'{"bed": "x", "bed": "y"}', "'bed' twice"),
        (b'{"a_b": "x", "A b": "y"}', "'A b' twice"),
        (b'{"bed": []}', "empty list"),
        (b'{"bed": " "}', "not a sentence"),
        (b'{"bed": ["x", 3]}', "not a sentence"),
        (b'{"bed": {"x": "y"}}', "not a sentence"),
        (b'{"cot": "x"}', "matches no class.*bed"),
        (b"{}", "matches no class"),
    ],
)
def test_bad_user_file(tmp_path, content, cause):
    path = tmp_path / "mine.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UserError, match=rf"mine\.json.*{cause}"):
        class_prompts(["bed"], None, str(path))


# The generator


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """A real chat model of a few thousand random weights, with no padding token."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("model")
    vocabulary = {word: number for number, word in enumerate(["<end>", "legs", "arms", "wheels", "leaves"])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="legs"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} <end> {% endfor %}"
    tokenizer.save_pretrained(folder)
    config = transformers.Qwen2Config(
        vocab_size=5, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    config.num_key_value_heads = 2
    transformers.Qwen2ForCausalLM(config).save_pretrained(folder)
    return str(folder)


def test_generated_file_is_read_back_and_follows_the_seed(wordnet, chat_model, tmp_path, capsys):
    def run(name, seed):
        classes, senses = ("sofa", "Plant", "binder", "couch"), {"plant": "plant.n.02"}
        out = tmp_path / name
        generate.generate(Options(out, classes, None, senses, chat_model, per_class=3, batch_size=5, seed=seed))
        return class_prompts(classes, None, str(out))

    prompts = run("a.json", seed=1)
    openings, endings = zip(*(sentence.split(" with ") for group in prompts for sentence in group), strict=True)
    assert list(openings) == template(
        *("sofa", "lounge", "sofa"), *("Plant", "flora", "Plant"), *["binder"] * 3, *("couch", "lounge", "couch")
    )
    assert all(re.fullmatch("(legs|arms|wheels|leaves| )+", ending) for ending in endings)
    assert "binder.n.02: sense of folder" in capsys.readouterr().err
    assert run("b.json", seed=1) == prompts != run("c.json", seed=2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [(" four legs. It is", "four legs"), (" a 2.5 m mast,\nand", "a 2.5 m mast"), (" no end", "no end")],
)
def test_first_sentence(text, expected):
    assert generate.first_sentence(text) == expected


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"classes": ()}, "--classes"),
        ({"classes": ("bed",), "classes_from": SHIPPED / "demo.json"}, "twice"),
        ({"senses": {"cot": "sofa.n.01"}}, "cot"),
        ({"senses": {"sofa": "sofa.n.00"}}, "not a noun sense"),
        ({"senses": {"sofa": "sofa.n.02"}}, "no sense sofa.n.02"),
        ({"per_class": 0}, "at least 1"),
        ({}, "Cannot load"),
    ],
)
def test_generator_mistakes(wordnet, tmp_path, mistake, cause):
    options = {"out": tmp_path / "out.json", "classes": ("sofa",), "model": str(tmp_path)} | mistake
    with pytest.raises(UserError, match=cause):
        generate.generate(Options(**options))
    assert not options["out"].exists()


@pytest.mark.parametrize("command", [["-m", "refine3d.prompts.generate"], ["prompts/generate.py"]])
def test_command_never_overwrites(command, tmp_path):
    out = tmp_path / "out.json"
    out.write_text("mine")
    result = python(*command, "--classes", "sofa", "--senses", "sofa", "sofa.n.01", "--out", str(out))
    assert (result.returncode, result.stderr) == (1, f"error: {out} exists. Remove it or choose another --out.\n")
    assert out.read_text() == "mine"


def test_our_folders_do_not_shadow_what_transformers_imports():
    """`kernels` and `prompts` are also published packages, and transformers looks for the first."""
    pytest.importorskip("transformers")
    result = python("-c", "from transformers import Qwen2ForCausalLM")
    assert result.returncode == 0, result.stderr
