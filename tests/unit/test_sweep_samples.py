import csv
import gzip
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sandboxd import text_files
from sandboxd.errors import InvalidRequest
from sandboxd.sweep import columns, run_folder
from sandboxd.sweep.analysis import samples
from sandboxd.sweep.analysis.samples import read_samples
from sandboxd.sweep.columns import number_reader

HEADER = "config,density,round,duration_us\n"
CLEAN = HEADER + "né,8,0,9\nné,8,1,1234.5\nné,1000,1,20\n"
SEMICOLONS = "config;density;round;duration_us\nné;8;0;9\nné;8;1;1234,5\nné;1000;1;20\n"


@pytest.fixture
def read(tmp_path):
    def read(data, decimal=None):
        (tmp_path / "samples.csv").write_bytes(data.encode() if isinstance(data, str) else data)
        cells = read_samples(tmp_path / "samples.csv", decimal).cells
        return {key: rows["duration_us"].tolist() for key, rows in cells.items()}

    return read


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        gzip.compress(CLEAN.encode()),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";"),
        CLEAN.replace("\n", ",,\n") + ",,,,,\n\n",
        CLEAN.replace(HEADER, "My sweep,,,\n\nConfig,Density,Round,Duration (µs)\n"),
        CLEAN.replace("né,1000", HEADER + "né,1000"),
        CLEAN.replace("1234.5", '"1,234.50"').replace("1000", '"1,000"'),
        CLEAN.replace("1234.5", '"1234,5"'),
        CLEAN.replace("1234.5", "1.2345E+03").replace(",8,", ",8.0,"),
        CLEAN + "Total,1016,2,1263.5\n",
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace("1234,5", "1.234,5").replace("1000", "1.000"),
        SEMICOLONS.replace("1234,5", "1\u202f234,5"),
        'note,duration_us,round,density,config\n"a,\nb",1234.5,1,8,"né"\n,20,1,1000,né\n',
    ],
)
@pytest.mark.parametrize("block", [1, 1 << 20])
def test_a_saved_file_reads_like_the_clean_one(read, data, block, monkeypatch):
    monkeypatch.setattr(
        text_files, "_BLOCK", block if isinstance(data, bytes) or '5"' not in data else 1 << 20
    )
    assert read(data) == {("né", 8): [1234.5], ("né", 1000): [20]}


def test_aws_rows_end_in_an_unquoted_cpu_list(read):
    header = "config,density,repeat,vm_index,numa_node,round,duration_us,exit_code,instance_id,cpuset\n"
    assert read(header + "B,2,1,0,0,1,7700.5,0,,1,97\nB,2,1,1,-1,1,7800.0,0,,\n") == {
        ("B", 2): [7700.5, 7800]
    }


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "no column config, density, round, duration_us"),
        ("config,density,round,duration_ms\n", "line 1: the header has no column duration_us"),
        (HEADER + "A,1,0,5\n", "no samples after the warm-up"),
        (HEADER.replace("round", "round,round"), r"line 1, column 4 \(round\)"),
        (CLEAN + "A,8,1,fast\n", r"line 5, column 4 \(duration_us\): cannot read 'fast'"),
        (CLEAN + "\nA,8,1,-3\n", "line 6, column 4"),
        (CLEAN + "A,8,1,nan\n", "line 5, column 4"),
        (CLEAN + "A,8,1,\n", "line 5, column 4.*missing"),
        (CLEAN + ",8,1,5\n", "line 5, column 1.*missing"),
        (CLEAN + "A,2.5,1,5\n", "line 5, column 2.*whole number"),
        (CLEAN + "A,0,1,5\n", "line 5, column 2"),
        (CLEAN + "A,8,1", "line 5, column 4.*ends early"),
        (CLEAN + "A,8,1,1234,5\n", "line 5, column 5.*only 4 columns"),
        (SEMICOLONS + "A;8;1;12.5\n", "line 5, column 4.*--decimal"),
        ("config;density;round;duration_us\nA;8;1;7\nA;8;1;1,234\n", "line 3, column 4.*--decimal"),
        (b"PK\x03\x04", "workbook"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged gzip"),
    ],
)
def test_a_broken_file_gets_its_line_and_column(read, data, message):
    with pytest.raises(InvalidRequest, match=message):
        read(data)


def test_the_option_settles_an_ambiguous_file(read):
    data = "config;density;round;duration_us\nA;8;1;1,234\n"
    assert (read(data, "."), read(data, ",")) == ({("A", 8): [1234]}, {("A", 8): [1.234]})


@given(st.integers(0, 10**12), st.sampled_from([",.", ".,", " ,", "'."]))
def test_grouped_numbers_read_back(tenths, marks):
    text = f"{tenths / 10:,.1f}".translate(str.maketrans(",.", marks))
    assert number_reader(marks[1])(text) == tenths / 10


FIELD = st.sampled_from(
    ["1", "2", " 3", "2.0", "1,5", '"1,5"', '"4"', ' "4"', "1e2", "", "x", "-1", "#", "1_0"]
)


@given(st.lists(st.lists(FIELD, min_size=3, max_size=5), max_size=3), st.sampled_from(",;"))
def test_the_quick_parser_agrees_with_the_careful_one(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "agree.csv"
    path.write_text(HEADER.replace(",", delimiter) + "".join(delimiter.join(row) + "\n" for row in rows))

    def outcome():
        try:
            return {key: cell["duration_us"].tolist() for key, cell in read_samples(path).cells.items()}
        except InvalidRequest as error:
            return str(error)

    quick = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samples, "_parse_quickly", lambda *_: None)
        assert outcome() == quick


ODD_IDS = [
    "a",
    "a\r",
    "a\n",
    "a\r\n",
    " a",
    "a ",
    "'a",
    "=1+1",
    "'=1+1",
    "\t=1",
    "007",
    "7",
    "1/2",
    "MAR1",
    "TRUE",
]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.text(
            st.sampled_from("a1 \t\r\n\0\x1a\"',;.#=-@é\ufeff") | st.characters(codec="utf-8"), min_size=1
        ),
        min_size=1,
    )
)
@example(ODD_IDS)
@example(["total", "density", 'a, "b"', "a\n#b", "x" * 200_000 + ".", "a" + "\n" * 2000])
def test_any_task_id_reads_back_and_is_no_formula(tmp_path_factory, ids):
    folder = tmp_path_factory.mktemp("ids")
    numbers = dict.fromkeys([*columns.WHOLE, *columns.TIMES], 1)
    rows = [{**numbers, "config": "A", "task": name, "verdict": "pass"} for name in ids]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_folder, "save_run", lambda *_: None)
        run_folder.add_pass(folder, SimpleNamespace(samples_size=0, samples_crc=0, passes=[]), None, rows)
        for _ in ("quickly", "carefully"):
            found = read_samples(folder / "samples.csv")
            assert [found.texts[code] for code in found.cells["A", 1]["task"]] == ids
            patch.setattr(samples, "_parse_quickly", lambda *_: None)
    with (folder / "samples.csv").open(newline="", encoding="utf-8") as file:
        assert all(row["task"][0] == "'" or row["task"][0].isalnum() for row in csv.DictReader(file))


def test_only_ids_that_a_spreadsheet_would_change_get_an_apostrophe():
    assert [name for name in [*ODD_IDS, "HumanEval/3"] if columns.as_cell(name) == name] == [
        "a",
        "7",
        "HumanEval/3",
    ]
