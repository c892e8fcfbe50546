"""The example notebook, and an interruption, in a real kernel."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from worldloop import Ending, Episode, Observation, Run, Turn
from worldloop.episode import Reply
from worldloop.runs.notebook import scores_html

INTERRUPTED = """
import os, signal, time

class Interrupts(worldloop.Watcher):
    def row(self, row):
        if (row["kind"], row["step"]) == ("train", 3):
            os.kill(os.getpid(), signal.SIGINT)  # as Jupyter does
            time.sleep(0.2)

short = recipe | {"stages": [recipe["stages"][0] | {"steps": 8}], "evaluation": {"episodes": 2, "every": 0}}
try:
    worldloop.train(short, "runs/short", envs=[Lamp], watcher=Interrupts())
except KeyboardInterrupt:
    print("saved", [path.name for path in worldloop.Run("runs/short").checkpoints])
print("resumed to", worldloop.train(short, "runs/short", envs=[Lamp])["steps"])
"""


@pytest.fixture(scope="module")
def executed(tmp_path_factory):
    folder, updates = tmp_path_factory.mktemp("notebook"), []
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/lamp.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(INTERRUPTED))

    class Client(NotebookClient):
        def process_message(self, message, *arguments):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/html"])
            return super().process_message(message, *arguments)

    Client(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    return folder, [cell.outputs for cell in notebook.cells if cell.cell_type == "code"], updates


def shown(outputs, kind):
    return "".join(output.data.get(kind, "") for output in outputs if "data" in output)


def printed(outputs):
    return "".join(output.text for output in outputs if output.get("name") == "stdout")


def test_the_notebook_trains_plots_and_uses_its_agent(executed):
    folder, (_, trained, plot, evaluation, episode, used, _), _ = executed
    summary = Run(folder / "runs/lamp").summary
    assert summary["success_after"] > max(summary["success_before"] + 0.15, 0.8)
    assert f"<td>{summary['success_after']:.3f}</td>" in shown(trained, "text/html") and shown(plot, "image/png")
    assert "control, blank images" in shown(evaluation, "text/html")
    assert re.search(r'<img src="data:image/png.*&lt;answer&gt;', shown(episode, "text/html"), re.DOTALL)
    assert printed(used) == "red ('red',)\ngreen ('green',)\nblue ('blue',)\n"


def test_progress_is_shown_as_it_goes(executed):
    steps = {int(step) for update in executed[2] for step in re.findall(r"rl: (\d+) of 20", update)}
    assert len(steps) > 3 and any("<polyline" in update for update in executed[2])


def test_interrupting_a_cell_saves_and_the_run_resumes(executed):
    assert re.fullmatch(r"saved \['step-00000[34]'\]\nresumed to 8\n", printed(executed[1][-1]))


def test_text_stays_text():
    markup = "<script>alert(1)</script>"
    turn = Turn(Observation(markup), Reply(markup), actions=(markup,))
    html = scores_html(markup, [], Episode(markup, 0, (turn,), Ending.FAILED, instructions=markup, error=markup))
    assert "<script" not in html and html.count("&lt;script&gt;") == 7
