import asyncio
import base64
import gzip
import json
import sys
import types

import numpy as np
import pytest
import torch
from PIL import Image

from tests.games import Says, run_episodes, spec
from worldloop import UsageError, evaluate
from worldloop.envs.svg.drawing import Refused, SvgRenderer
from worldloop.envs.svg.env import pixel_similarity
from worldloop.envs.svg.icons import icon
from worldloop.models.image_similarity import DreamSim
from worldloop.rollout.checks import check_env
from worldloop.rollout.scores import score
from worldloop.rollout.scripted import SCRIPTED

BY_PIXELS = {"scorers": {"tests.games:same_pixels": 2}, "size": 32}
BLANK = '<svg viewBox="0 0 64 64"></svg>'
HALF = '<svg viewBox="0 0 2 2"><rect width="1" height="2" fill="red"/></svg>'


def draw(*texts):
    """A drawing or a refusal for each."""

    async def one(renderer, text):
        try:
            return await renderer.draw(text)
        except Refused as refusal:
            return str(refusal)

    async def run():
        async with SvgRenderer(32) as renderer:
            return [await one(renderer, text) for text in texts]

    return asyncio.run(run())


def seven(target, drawing):
    return 7


def says(*drawings):
    return Says(*(f"<answer>{drawing}</answer>" for drawing in drawings))


def test_svg_as_models_and_editors_write_it_draws_the_same_image():
    drawings = draw(
        HALF,
        f"I will use an <svg> element. A draft: {BLANK} And the result: {HALF}",
        HALF.replace("<rect", "<switch><foreignObject><p/></foreignObject><rect").replace("</svg>", "</switch></svg>"),
        '<svg:svg xmlns:svg="http://www.w3.org/2000/svg" viewBox="0 0 2 2">'
        '<svg:rect width="1" height="2" fill="red"/></svg:svg>',
        f"Here it is:\n```xml\n<?xml version='1.0' encoding='UTF-16'?>\n{HALF}\n```",
        '<svg width="2mm" height="2mm"><!-- a --><rect width="50%" height="100%" fill="red"/></svg>',
        '<svg viewBox="0 0 2 2" width="1e9" height="9"><defs><path id="a" d="M0 0h1v2H0"/></defs>'
        '<use xlink:href="#a" fill="red"/></svg>',
        '<!DOCTYPE svg PUBLIC "-//W3C//DTD SVG 1.1//EN" "svg11.dtd" [<!ENTITY ns "http://www.w3.org/2000/svg">]>'
        '<svg xmlns="&ns;" xmlns:ink="urn:ink" ink:zoom="2" viewBox="0 0 2 2"><ink:view/><metadata><image/></metadata>'
        '<style>.a{fill:red}</style><rect class="a" width="1" height="2"/></svg>',
    )
    expected = np.full((32, 32, 3), 255)
    expected[:, :16, 1:] = 0
    assert [(np.asarray(drawing.image) == expected).all() for drawing in drawings] == [True] * 8


def test_text_is_drawn_whatever_font_it_asks_for():
    (drawing,) = draw('<svg viewBox="0 0 9 9"><text y="8" font-size="9" font-family="Nonesuch">H</text></svg>')
    assert np.asarray(drawing.image).min() < 50


def test_a_drawing_can_show_no_file_and_no_bitmap(tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "target.png")
    (tmp_path / "target.svg").write_text(HALF.replace("<rect", '<rect id="a"'))
    (tmp_path / "red.css").write_text("rect {fill: red}")
    data = "data:image/png;base64," + base64.b64encode((tmp_path / "target.png").read_bytes()).decode()
    size, file = 'width="8" height="8"', tmp_path / "target.png"
    bodies = [
        f'<image {size} href="{data}"/>',
        f'<image {size} xlink:href="{file}"/>',
        f'<s:image xmlns:s="http://www.w3.org/2000/svg" {size} href="{file}"/>',
        f'<filter id="f"><feImage href="{data}"/></filter><rect {size} filter="url(#f)"/>',
        f'<use href="{tmp_path}/target.svg#a"/>',
        f'<pattern id="p" {size}><a><image {size} href="{data}"/></a></pattern><rect {size} fill="url(#p)"/>',
    ]
    entities = [f'<!ENTITY e SYSTEM "{tmp_path}/target.svg">', f"<!ENTITY e '&#60;image {size} href=\"{data}\"/>'>"]
    documents = [f'<svg viewBox="0 0 8 8">{body}</svg>' for body in bodies]
    documents += [f'<!DOCTYPE svg [{entity}]><svg viewBox="0 0 8 8">&e;</svg>' for entity in entities]
    ignored = f'<style>@import "{tmp_path}/red.css";</style><foreignObject {size}><img src="{file}"/></foreignObject>'
    *refusals, styled = draw(*documents, f"<svg><rect {size}/>{ignored}</svg>")
    assert all(isinstance(refusal, str) for refusal in refusals) and "<image> is not allowed" in refusals[0]
    assert styled.image.getpixel((2, 2)) == (0, 0, 0)


def test_an_oversized_or_endless_drawing_is_refused_and_the_next_is_drawn():
    uses = "".join(f'<g id="a{n}">' + f'<use href="#a{n - 1}"/>' * 9 + "</g>" for n in range(1, 12))
    attacks = {
        "longer than 1,000,000": " " * 2_000_000,
        "longer than 50,000": f'<svg><path d="M0 0{"h1" * 30_000}"/></svg>',
        "more than 2,000 elements": f"<svg>{'<g/>' * 2001}</svg>",
        "deeper than 32": f"<svg>{'<g>' * 50_000}{'</g>' * 50_000}</svg>",
        "draw": f'<svg><defs><rect id="a0" width="5" height="5"/>{uses}</defs><use href="#a11"/></svg>',
        "too much time": '<svg><filter id="f"><feTurbulence numOctaves="99999999" baseFrequency="1"/></filter>'
        '<rect width="30" height="30" filter="url(#f)"/></svg>',
        "or memory": '<svg viewBox="0 0 1 1"><pattern id="p" width="4000" height="4000" patternUnits="userSpaceOnUse">'
        '<rect width="5" height="5"/></pattern><rect width="1" height="1" fill="url(#p)"/></svg>',
        "not well-formed": "<svg><rect></svg>",
        "no <svg>": "a red square",
    }
    *refusals, after = draw(*attacks.values(), HALF)
    assert [cause for cause, refusal in zip(attacks, refusals, strict=True) if cause not in refusal] == []
    assert after.image.getpixel((0, 0)) == (255, 0, 0)


def test_each_turn_is_rewarded_and_the_last_drawing_is_the_score():
    game = spec("svg", **BY_PIXELS)
    (revised,) = run_episodes(says("<svg>", icon(0)), game, strategy="no_think")
    assert [(turn.valid, turn.reward) for turn in revised.turns] == [(False, 0), (True, 2)] and revised.score == 1
    assert "not drawn" in revised.turns[1].observation.text
    (spoiled,) = run_episodes(says(icon(0), "<svg>"), game, strategy="no_think")
    assert spoiled.score == 0 and len(spoiled.turns[1].observation.images) == 2
    (silent,) = run_episodes(Says("no answer"), game, strategy="no_think")
    scores = score([revised, spoiled, silent])
    assert (scores.metric, scores.score) == ("similarity", pytest.approx(1 / 3))


def test_a_pasted_drawing_of_several_lines_is_one_turn(cli):
    keys = icon(0).replace("><", ">\n<") + "\n"
    code, out, _ = cli("play", "svg", "-o", "scorers={'tests.games:same_pixels': 1}", keys=keys)
    assert code == 0 and "The similarity is 1.000" in out and "[image: " in out


def test_it_passes_its_checks():
    assert [one.check for one in asyncio.run(check_env(spec("svg", **BY_PIXELS), 4)) if one.status != "ok"] == ["state"]


@pytest.mark.hub
def test_dino_ranks_the_true_source_over_a_recolouring_over_a_blank():
    game = spec("svg")
    (true,) = run_episodes(SCRIPTED["expert"], game, strategy="no_think")
    (other,) = run_episodes(says(icon(0).replace("purple", "green"), BLANK), game, strategy="no_think")
    near, blank = (turn.reward / 5 for turn in other.turns)
    assert true.score > 0.9999 > near > blank + 0.1 and true.reward == pytest.approx(10)


def test_dreamsim_is_one_minus_its_distance_clipped(monkeypatch, tmp_path):
    def dreamsim(pretrained, device, cache_dir):
        """The package's interface, with an image's first pixel as its embedding."""
        model = types.SimpleNamespace(embed=lambda pixels: pixels - 100)
        return model, lambda image: torch.tensor([image.getpixel((0, 0))]).float()

    monkeypatch.setitem(sys.modules, "dreamsim", types.SimpleNamespace(dreamsim=dreamsim))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    target, *others = (Image.new("RGB", (1, 1), rgb) for rgb in [(105, 100, 100), (103, 104, 100), (0, 100, 100)])
    assert [DreamSim()(target, other) for other in others] == pytest.approx([0.6, 0])


def test_a_folder_is_read_as_people_save_it_and_no_image_is_in_two_splits(tmp_path, caplog):
    (tmp_path / "inner").mkdir()
    for seed in range(6):
        (tmp_path / f"{seed}.svg").write_text(icon(seed))
    (tmp_path / "inner/again.SVG").write_bytes(("<!-- é -->\r\n" + icon(0)).encode("utf-16"))
    (tmp_path / "bom.svg").write_bytes(icon(1).encode("utf-8-sig"))
    latin = icon(6).replace("</svg>", '<title xlink:title="a">é</title></svg>').encode("cp1252")
    (tmp_path / "declared.svg").write_bytes(b'\n<?xml version="1.0" encoding="windows-1252"?>' + latin)
    (tmp_path / "undeclared.svg").write_bytes(latin)
    (tmp_path / "zipped.svgz").write_bytes(gzip.compress(icon(7).encode()))
    (tmp_path / "broken.svg").write_text("<svg><g></svg>")
    options = {"folder": str(tmp_path), **BY_PIXELS}
    results = [evaluate("svg", "expert", options=options, split=split) for split in ("train", "validation", "test")]
    keys = [episode.task_key for result in results for episode in result.episodes]
    assert len(set(keys)) == len(keys) == 8 and {result.scores.score for result in results} == {1}
    assert "2 of the SVGs" in caplog.text and "broken.svg: it is not well-formed" in caplog.text
    assert "undeclared.svg: it is not well-formed XML, or not in UTF-8" in caplog.text


def test_a_dataset_keeps_its_own_splits(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (data := tmp_path / "icons").mkdir()
    for split, seeds in {"train": range(12), "test": [0, 20]}.items():
        (data / f"{split}.jsonl").write_text("".join(json.dumps({"Svg": icon(seed)}) + "\n" for seed in seeds))
    options = {"dataset": str(data), **BY_PIXELS}
    counts = [
        evaluate("svg", "expert", options=options, split=split).scores.episodes
        for split in ("train", "validation", "test")
    ]
    assert counts == [10, 1, 2]
    with pytest.raises(UsageError, match='no column "code"'):
        evaluate("svg", "expert", options={**options, "column": "code"})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"folder": "nowhere"}, "no folder nowhere"),
        ({"folder": "tests/envs"}, "holds no SVG"),
        ({"scorers": {"dinoo": 1}}, 'did you mean "dino"'),
        ({"scorers": "dino"}, "names with weights"),
        ({"scorers": {f"{__file__}:seven": 1}}, "the score of seven must be a number from 0"),
        ({"fodler": "x"}, 'did you mean "folder"'),
    ],
)
def test_a_mistake_names_its_cause(options, cause):
    with pytest.raises(UsageError, match=cause):
        evaluate("svg", "expert", options=options, episodes=1)


def test_pixels_scores_the_mean_difference_of_the_colours():
    blank, half = (drawing.image for drawing in draw(BLANK, HALF))
    assert pixel_similarity(half, half) == 1
    assert pixel_similarity(half, blank) == pytest.approx(1 - 1 / 2 * 2 / 3)  # Red lacks two of white's three channels.
