"""A model sees its images, at their own size, and encodes those of a table once."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.games import noise, watch
from tests.tiny_models import SMOLVLM, load
from worldloop import Observation, UsageError, load_recipe
from worldloop.episode import FROM_TABLE, Message
from worldloop.models.loading import cpu_has_bfloat16
from worldloop.models.logprobs import Sample, logprobs
from worldloop.models.vision import pixel_inputs, warn_of_small_images
from worldloop.recipes.schema import MemorySettings


def changed_copy(source, target, change):
    shutil.copytree(source, target)
    weights = load_file(target / "model.safetensors")
    save_file({name: change(name, value) for name, value in weights.items()}, target / "model.safetensors")
    return target


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fast_path_that_loses_the_images_is_turned_off(network, monkeypatch, caplog, dtype):
    assert network("qwen2_5_vl", dtype=dtype).uses("tree_attention")
    model = transformers.Qwen2_5_VLForConditionalGeneration
    forward = model.forward

    def as_in_5_17(self, *arguments, mm_encoder_outputs=None, **others):
        return forward(self, *arguments, **others)

    monkeypatch.setattr(model, "forward", as_in_5_17)
    assert not network("qwen2_5_vl", dtype=dtype).uses("tree_attention")
    assert "does not see images" in caplog.text


@pytest.mark.hub
@pytest.mark.skipif(not cpu_has_bfloat16(), reason="bfloat16 is emulated on this CPU")
def test_rounding_alone_turns_nothing_off_for_smolvlms_small_images(caplog):
    model = load_recipe("frozenlake-smolvlm").model
    net = load(SMOLVLM, dtype="bfloat16", processor=model.processor, lora={"rank": 16}, freeze_vision=False)
    assert net.uses("lean_layers") and "is off" not in caplog.text


@pytest.mark.parametrize("fast", [True, False])
def test_a_model_that_ignores_its_images_is_refused(tiny_folder, tmp_path, fast):
    blind = changed_copy(tiny_folder("qwen2_5_vl"), tmp_path / "blind", lambda name, x: x * ("merger" not in name))
    with pytest.raises(UsageError, match="ignores its images"):
        load(blind, fast=fast, dtype="bfloat16")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("arguments", "warns"),
    [
        (load_recipe("dataset-smolvlm").model.processor, False),
        ({"size": {"longest_edge": 1024}}, False),
        ({"size": {"longest_edge": 256}}, True),
        ({"max_image_size": {"longest_edge": 256}, "image_seq_len": 16}, True),
    ],
)
def test_images_below_smolvlms_own_size_get_a_warning(caplog, arguments, warns):
    warn_of_small_images(transformers.AutoConfig.from_pretrained(SMOLVLM), arguments, {})
    assert ("down to 256 px, and the model's own size is 512" in caplog.text) == warns == bool(caplog.text)


@pytest.mark.parametrize(("pixels", "warns"), [(64 * 64, True), (128 * 128, False)])
def test_a_lower_limit_on_qwens_pixels_gets_a_warning(network, caplog, pixels, warns):
    network("qwen2_5_vl", fast=False, processor={"max_pixels": pixels})
    assert ("max_pixels scales images down to 4,096" in caplog.text) == warns


def read(folder, from_table=True, **settings):
    """A new process's log-probabilities after two images, and how many it encoded."""
    net, seen = load(folder, **settings), Observation(noise(1), noise(2))
    for image in seen.images:
        image.info[FROM_TABLE] = from_table
    encoded = watch(net.model.model.visual.patch_embed, len)
    return logprobs(net, [Sample.of(net.renderer.demonstration([Message("user", seen)], "ab"))], 4096, 1.0), len(
        encoded
    )


def stored():
    return sorted(Path(os.environ["WORLDLOOP_CACHE"]).rglob("*.safetensors"))


def test_a_tables_features_are_encoded_once_for_all_runs_and_a_damaged_file_again(tiny_folder):
    folder = tiny_folder("qwen3_vl")
    assert read(folder, from_table=False)[1] == 2 and not stored()
    (first, encoded), (second, again) = read(folder), read(folder, lora={"rank": 2})
    assert (encoded, again) == (2, 0) and torch.allclose(first, second, atol=1e-6)
    stored()[0].write_bytes(stored()[0].read_bytes()[:-9])
    assert read(folder)[1] == 1


def test_features_are_not_reused_for_other_weights_sizes_or_types(tiny_folder, tmp_path):
    folder = tiny_folder("qwen3_vl")
    tower = changed_copy(folder, tmp_path / "tower", lambda name, x: x + 0.1 * ("merger" in name))
    text = changed_copy(folder, tmp_path / "text", lambda name, x: x + 0.1 * ("lm_head" in name))
    assert read(folder)[1] == 2 and read(text)[1] == 0
    assert read(tower)[1] == read(folder, dtype="bfloat16")[1] == read(folder, processor={"max_pixels": 1024})[1] == 2


def test_a_cache_that_cannot_be_written_costs_one_warning(tiny_folder, tmp_path, monkeypatch, caplog):
    assert read(tiny_folder("qwen3_vl"), memory=MemorySettings(image_disk_mb=0))[1] == 2 and not stored()
    (tmp_path / "file").touch()
    monkeypatch.setenv("WORLDLOOP_CACHE", str(tmp_path / "file"))
    assert read(tiny_folder("qwen3_vl"))[1] == 2 and caplog.text.count("no more image features") == 1


@pytest.mark.parametrize("name", ["qwen2_5_vl", pytest.param("smolvlm", marks=pytest.mark.hub)])
def test_cached_features_reach_the_model_in_the_form_that_its_tower_gives(network, name):
    net = network(name)
    (span,) = net.renderer.demonstration([Message("user", Observation(noise(0)))], "").context.image_spans
    own = net.model.base_model.get_image_features(**pixel_inputs(net.renderer.process_images([[span.image]])))
    cached = net.images.outputs([span], torch.arange(1))
    assert torch.is_tensor(cached.pooler_output) == torch.is_tensor(own.pooler_output)
