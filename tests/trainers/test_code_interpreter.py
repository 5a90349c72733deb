"""The unmodified e2b-code-interpreter, on the template of `--preset code-interpreter`."""

import base64

import e2b
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox

from tests.support.fronts import point_clients_at
from tests.support.presets import build_preset

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def sandbox(daemon, client):
    build_preset(client, Sandbox.default_template)
    with pytest.MonkeyPatch.context() as monkeypatch:
        point_clients_at(daemon, monkeypatch)
        options = {"timeout": 3600, "request_timeout": 600, "allow_internet_access": False}
        with Sandbox.create(envs={"OF": "sandbox"}, **options) as sandbox:
            yield sandbox
    client.remove_template(Sandbox.default_template)


def chart_of(sandbox, code):
    cell = sandbox.run_code(f"import matplotlib.pyplot as plt, datetime as dt\n{code}\nplt.show()")
    assert cell.error is None, cell.error.traceback
    (result,) = cell.results
    assert base64.b64decode(result.png).startswith(b"\x89PNG") and not result.extra
    return result.chart


def test_cells_keep_their_state_and_give_output_results_and_errors(sandbox):
    lines = []
    first = sandbox.run_code(
        "import sys\nx = 41\nprint('é')\nprint('no', file=sys.stderr)", on_stdout=lines.append
    )
    assert (first.logs.stdout, first.logs.stderr, first.results) == (["é\n"], ["no\n"], [])
    assert [it.line for it in lines] == ["é\n"]
    second = sandbox.run_code("x + 1")
    assert (second.text, first.execution_count, second.execution_count) == ("42", 1, 2)
    error = sandbox.run_code("x / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "x / 0" in error.traceback and "\x1b" not in error.traceback
    assert sandbox.run_code("{'a': [x, None]}").results[0].json == {"a": [41, None]}
    (table,) = sandbox.run_code("import pandas\npandas.DataFrame({'n': [1.5, None]})").results
    assert table.data == {"n": [1.5, None]} and "<table" in table.html
    sandbox.files.write("given", "text")
    assert sandbox.run_code("open('given').read()").text == "text"
    assert sandbox.run_code("!whoami").logs.stdout[0].strip() == "user"
    assert sandbox.run_code("input()").error


def test_variables_come_from_the_sandbox_and_from_one_call(sandbox):
    code = "import os; os.environ['OF'], os.environ.get('MORE')"
    assert sandbox.run_code(code, envs={"OF": "call", "MORE": "'"}).text == """('call', "'")"""
    assert sandbox.run_code(code).text == "('sandbox', None)"


def test_each_kind_of_chart_has_its_data(sandbox):
    line = chart_of(
        sandbox, "plt.plot([dt.date(2020, 1, n) for n in (1, 2)], [3, 4], label='l'); plt.ylabel('v (m)')"
    )
    assert (line.type, line.x_scale, line.y_unit, line.elements[0].label) == ("line", "datetime", "m", "l")
    assert line.elements[0].points == [("2020-01-01T00:00:00", 3), ("2020-01-02T00:00:00", 4)]
    code = """
figure, axes = plt.subplots(2, 2)
figure.suptitle("all")
axes[0, 0].barh(["a", "b"], [1, 2], label="g")
axes[0, 1].pie([3, 1], labels=["most", "rest"])
axes[1, 0].scatter([1], ["y"])
axes[1, 1].boxplot([[1, 2, 3, 4, 50]], tick_labels=["box"])
"""
    chart = chart_of(sandbox, code)
    bar, pie, scatter, box = (it.elements for it in chart.elements)
    assert chart.title == "all" and scatter[0].points == [(1, "y")]
    assert [(it.label, it.group, it.value) for it in bar] == [("a", "g", 1), ("b", "g", 2)]
    assert [(it.label, it.angle) for it in pie] == [("most", 270), ("rest", 90)]
    (it,) = box
    assert (it.min, it.first_quartile, it.median, it.third_quartile, it.max) == (1, 2, 3, 4, 4)
    assert (it.label, it.outliers) == ("box", [50])


def test_a_time_out_interrupts_its_cell_and_keeps_the_state(sandbox):
    sandbox.run_code("kept = 1")
    for timeout in (2, 0.01):
        with pytest.raises(e2b.TimeoutException):
            sandbox.run_code("while True: pass", timeout=timeout, envs={"OF": "call"})
    assert sandbox.run_code("import os; kept, os.environ['OF']").text == "(1, 'sandbox')"


def test_contexts_are_apart_and_outlive_their_kernels(sandbox):
    context = sandbox.create_code_context(cwd="/tmp/c", request_timeout=600)
    assert context.id in [it.id for it in sandbox.list_code_contexts()]
    assert sandbox.run_code("import os; y = os.getcwd(); y", context=context).text == "/tmp/c"
    assert sandbox.run_code("y").error.name == "NameError"
    assert sandbox.run_code("os._exit(1)", context=context).error.name == "KernelDied"
    assert sandbox.run_code("import os; y = 1; os.environ['OF']", context=context).text == "sandbox"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("y", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=context)


def test_bash_keeps_its_state_and_other_languages_are_refused(sandbox):
    sandbox.run_code("cd /usr; A=1", language="bash")
    assert "".join(sandbox.run_code("echo $PWD $A $OF", language="bash").logs.stdout) == "/usr 1 sandbox\n"
    with pytest.raises(e2b.SandboxException, match="this template has bash, python"):
        sandbox.run_code("1", language="java")


async def test_sandboxes_draw_numbers_of_their_own(sandbox):
    drawn, code = set(), "import random, numpy; random.random(), numpy.random.rand()"
    for _ in range(2):
        async with await AsyncSandbox.create(allow_internet_access=False, request_timeout=300) as other:
            drawn |= set((await other.run_code(code)).text.split())
    assert len(drawn) == 4
