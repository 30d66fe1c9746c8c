import gzip
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake
from matplotlib.image import imread
from pyiceberg.catalog.sql import SqlCatalog
from typer.testing import CliRunner

import feeds
from feeds.cli.app import app
from feeds.cli.targets import open_stored
from tests.reading import write_parts

RECIPES = """
import time
import numpy as np
import feeds

print("noise from the script")
lists = feeds.from_columns({"x": [[1] * (n % 6) for n in range(40)], "y": np.arange(40)})
padded = lists.pad("x", 6).map(lambda c: {"x": c["x"], "x_mask": c["x_mask"]}).batch(5)
windows = feeds.from_columns({"t": np.sin(np.arange(99.0))}).rolling("t", 12).batch(4)
tiles = feeds.from_columns({"$image": np.random.rand(4, 3, 20, 20)})
mixed = feeds.mix({"a": lists, "b": lists})
broken = lists.map(lambda c: c["missing"])
number = 3

def nap(columns):
    time.sleep(0.05)
    return columns

def slow():
    return lists.map(nap).rolling("y", 2).batch(10)
"""


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def report(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "recipes.py").write_text(RECIPES)
    return tmp_path / "recipes.py"


@pytest.fixture
def table(tmp_path):
    n = [pa.array([1, None], pa.int32()), pa.array([3], pa.int64())]
    return write_parts(tmp_path / "table", n=n, x=[[0.5, float("nan")], [1.0]])


def test_inspect_tells_rows_columns_nulls_and_differences(table):
    (source,) = report("inspect", table)["sources"]
    assert (source["rows"], source["chunks"]) == (3, 2)
    assert source["columns"][0] == {
        "name": "n",
        "dtype": "int64",
        "shape": [],
        "sparse": False,
        "nulls": 1,
    }
    assert "'n' is int32 in" in source["warnings"][0]
    assert "read as int64" in run("inspect", table).stdout


def test_inspect_finds_tiledb_arrays_here_and_in_a_bucket(tmp_path, gcs):
    feeds.from_columns({"x": np.ones((5, 3))}).write_tiledb(tmp_path / "array", local=True)
    remote = gcs.upload(tmp_path / "array")
    settings = [f"--option={key}={value}" for key, value in gcs.tiledb_config.items()]
    for arguments in ([tmp_path / "array"], [remote, *settings]):
        (source,) = report("inspect", *arguments)["sources"]
        assert source["rows"] == 5
        assert {c["name"]: c["shape"] for c in source["columns"]}["x"] == [3]


def test_inspect_reads_parquet_in_a_bucket(table, gcs):
    settings = [f"--option={key}={value}" for key, value in gcs.options.items()]
    assert report("inspect", gcs.upload(table), *settings)["sources"][0]["rows"] == 3


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.tsv", "a.txt", "delta", "iceberg"])
def test_text_and_tables_are_inspected_previewed_and_converted(tmp_path, name):
    rows, path = pa.table({"n": [1, 2], "word": ["a", "b"]}), tmp_path / name
    settings = ["format=csv", "delimiter=;"] if name == "a.txt" else []
    if name == "delta":
        write_deltalake(path, rows)
    elif name == "iceberg":
        catalog = SqlCatalog("own", uri="sqlite:///:memory:", warehouse=tmp_path.as_uri())
        catalog.create_namespace("n")
        (table := catalog.create_table("n.t", rows.schema)).append(rows)
        path = table.metadata_location
    elif name == "a.jsonl.gz":
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows.to_pylist())).encode()))
    else:
        path.write_text("n,word\n1,a\n2,b\n".replace(",", ";" if settings else "\t"))
    arguments = [path, *(f"--option={one}" for one in settings)]
    assert report("inspect", *arguments)["sources"][0]["rows"] == 2
    assert report("preview", *arguments)["batch"]["n"]["first_rows"] == [1, 2]
    open_stored(str(path), settings).write_parquet(tmp_path / "out", local=True)  # as the job does
    assert pq.read_table(tmp_path / "out").to_pydict() == rows.to_pydict()


def test_inspect_warns_of_a_weak_shuffle_until_its_remedy_is_taken(tmp_path, script):
    write_parts(tmp_path / "sorted", 10, label=[np.arange(400) // 10])
    opened = f"feeds.read_parquet({str(tmp_path / 'sorted')!r})"
    script.write_text(
        f"import feeds\nweak, mixed = ({opened}.shuffle(window=w) for w in (40, 'all'))"
    )
    (warning,) = (
        w for w in report("inspect", f"{script}:weak")["sources"][0]["warnings"] if "weak" in w
    )
    assert "order of 'label', and a batch draws on only 4 of its 40 chunks" in warning
    assert 'shuffle(window="all")' in warning
    assert "A weak shuffle" not in run("inspect", f"{script}:mixed").stdout


def test_inspect_covers_a_mix(script):
    assert len(report("inspect", f"{script}:mixed")["sources"]) == 2


def test_preview_gives_the_shapes_after_each_stage_and_the_first_batch(script):
    shown = report("preview", f"{script}:padded")
    assert [stage["columns"] for stage in shown["stages"]] == [
        {"x": "int64[?]", "y": "int64"},
        {"x": "int64[6]", "x_mask": "bool[6]", "y": "int64"},
        {"x": "int64[6]", "x_mask": "bool[6]"},
    ]
    assert shown["batch"]["x"]["shape"] == [5, 6]
    assert shown["batch"]["x"]["first_rows"][2] == [1, 1, 0, 0, 0, 0]
    assert "without y" in run("preview", f"{script}:padded").stdout


def test_preview_of_a_bare_path_copes_with_nulls(table):
    assert report("preview", table)["batch"]["n"]["first_rows"] == [1, "nan", 3]
    assert "['n'] hold nulls" in run("preview", table).stderr


@pytest.mark.parametrize("name", ["padded", "windows", "tiles"])
def test_plot_draws_the_batch(script, tmp_path, name):
    assert run("preview", f"{script}:{name}", "--plot", tmp_path / "batch.png").exit_code == 0
    red, _, blue, _ = np.moveaxis(imread(tmp_path / "batch.png"), -1, 0)
    assert (abs(red - blue) > 0.1).mean() > 0.01


def test_profile_names_the_slow_stage_and_the_cpus_for_a_step_time(script):
    found = report("profile", f"{script}:slow", "--step-time", 0.1, "--ranks", 4, "--seconds", 0)
    assert "bottleneck is map(nap)" in found["bottleneck"]
    assert sum(found["shares"].values()) == pytest.approx(1)
    assert found["bytes_read"] > 0
    assert found["cpus_needed"] == np.ceil(1.5 * 400 / found["task_rows_per_second"])


@pytest.mark.parametrize(
    ("recipe", "helps"),
    [
        ("one_chunk.shuffle().map(nap)", True),
        ("one_chunk.map(nap)", True),
        ("chunks.map(nap).shuffle()", True),
        ("one_chunk.map(nap).shuffle()", True),
        ("one_chunk.map(nap).rolling('id', 2)", False),
        ("one_chunk.take(100).shuffle().map(nap)", False),
        ("one_chunk.shuffle().map(nap, batch_size=4096)", False),
        ("one_chunk.shuffle().map(nap, concurrency=2)", False),
    ],
)
def test_profile_says_that_more_cpus_help_only_when_they_would(tmp_path, script, recipe, helps):
    lines = []
    for name, size in (("one_chunk", 4096), ("chunks", 128)):
        folder = write_parts(tmp_path / name, size, id=[range(4096)])
        lines.append(f"{name} = feeds.read_parquet({str(folder)!r})")
    script.write_text("\n".join([RECIPES, *lines, f"feed = {recipe}.batch(256)"]))
    said = report("profile", f"{script}:feed", "--seconds", 0)["bottleneck"]
    assert "bottleneck is map(nap)" in said
    assert ("more data CPUs help" in said, "would not help" in said) == (helps, not helps)


def test_a_short_profile_counts_only_the_part_of_a_window_that_it_used(script):
    ids = "feeds.from_columns({'id': np.arange(4096)})"
    script.write_text(f"{RECIPES}feed = {ids}.shuffle().map(nap).batch(10)")
    found = report("profile", f"{script}:feed", "--seconds", 0)
    assert (found["bytes_read"], found["bytes_per_row"]) == (8 * 4096, 8)


def test_profile_prints_a_table(table):
    assert "making batches" in run("profile", table).stdout


@pytest.mark.parametrize("command", ["inspect", "preview", "profile"])
@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("{folder}/nothing", "nothing"),
        ("{folder}/gone.py:feed", "no file"),
        ("{script}", "recipes.py:NAME. There are: 'lists'"),
        ("{script}:paded", "Did you mean 'padded'"),
        ("{script}:number", "is a int, not a feed"),
        ("{script}:nap", "TypeError"),
    ],
)
def test_errors_are_a_line_or_two(tmp_path, script, command, target, message):
    result = run(command, target.format(folder=tmp_path, script=script))
    lines = result.stderr.replace("noise from the script\n", "").splitlines()
    assert (result.exit_code, result.stdout) == (1, "")
    assert 1 <= len(lines) <= 2
    assert lines[0].startswith("error: ")
    assert message in lines[0]


def test_an_error_in_a_function_or_a_script_has_no_traceback(script):
    result = run("preview", f"{script}:broken", "--json")
    assert result.exit_code == 1
    assert "KeyError: 'missing'" in json.loads(result.stdout)["error"]
    assert "File " not in result.output
    script.write_text("import feeds\nfeeds.from_columns({'a': [1]}).select('b')")
    assert "recipes.py, line 2: select: there is no column 'b'" in run("inspect", script).stderr


@pytest.mark.parametrize("command", ["inspect", "preview"])
def test_text_from_files_is_never_markup_or_a_control_code(tmp_path, command):
    name = "[/bold][red]:smile:\x1b[2J"
    pq.write_table(pa.table({name: [name]}), tmp_path / "[b].parquet")
    shown = run(command, tmp_path).output
    assert r"[/bold][red]:smile:\x1b[2J" in shown
    assert "\x1b" not in shown
    assert "\x1b" not in run(command, tmp_path / name).output


def test_help_and_import_load_neither_torch_nor_ray():
    check = (
        "import sys, feeds, feeds.cli\n"
        "feeds.from_columns, feeds.read_parquet, feeds.SlidingWindow, feeds.stages.Pad\n"
        "sys.argv = ['feeds', '--help']\n"
        "try: feeds.cli.main()\n"
        "finally: print(sorted({'torch', 'ray', 'tiledb', 'gcsfs'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert "profile" in result.stdout
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "[]")
