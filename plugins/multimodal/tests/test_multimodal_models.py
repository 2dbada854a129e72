"""Prompts with images, video and sound, against transformers' processor and model."""

import copy
import io
import json
import re
import shutil
import sys
import wave

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image

from corellm import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from corellm.batch.labels import Labeller
from corellm.errors import ModelLoadError
from corellm.testing import metric
from corellm_multimodal._windows import see

SEEING = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe", "llava", "idefics3"]
SPLITS = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
SETTINGS = {"temperature": 0, "max_tokens": 6, "logprobs": 3, "ignore_eos": True}
GREEDY = SamplingParams(**SETTINGS)
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
needs_video = pytest.mark.skipif(
    not transformers.utils.is_torchvision_available(), reason="needs torchvision"
)


def user(*parts):
    parts = [
        p if isinstance(p, str | dict) else {"type": "image_pil", "image_pil": p} for p in parts
    ]
    return {"role": "user", "content": parts}


def count_encodings(llm):
    calls = []

    def watch(model):
        encode = model.encode
        model.encode = lambda payload: calls.append(1) or encode(payload)

    llm.apply_model(watch)
    return calls


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", SEEING)
def test_images_in_chunks_beside_text(tiny_of, picture, kind, device):
    tiny, images = tiny_of(kind), [picture(), picture(16, 50, 1), picture(30, 30, 2)]
    chats = [
        [user("Compare", images[0], images[1], "please")],
        [user("Only text")],
        [user(images[2], "One"), {"role": "assistant", "content": "Yes"}, user("Two", images[0])],
    ]
    tolerance = 1e-4 if device == "cpu" else 1e-2
    with tiny.engine(device=device, max_num_batched_tokens=11, max_num_seqs=2) as llm:
        calls = count_encodings(llm)
        results = llm.chat(chats, SamplingParams(prompt_logprobs=1, **SETTINGS))
        later = llm.chat(chats[1], GREEDY)[0]  # in a slot that an image's request has left
    assert len(calls) == 3
    tiny.check(results[0], tolerance=tolerance, images=[images[:2]])
    tiny.check(results[2], tolerance=tolerance, images=[[images[2], images[0]]])
    for result in results[1], later:
        tiny.check(result, tolerance=tolerance)


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_preemption_runs_the_image_again(tiny_of, picture, prefix_caching):
    tiny, images = tiny_of("qwen3_vl"), [picture(48, 40, seed) for seed in range(3)]
    prompts = [{"prompt": f"See {IMAGE}", "multi_modal_data": {"image": each}} for each in images]
    tight = {"block_size": 4, "num_gpu_blocks_override": 22, "max_num_batched_tokens": 16}
    with tiny.engine(
        max_model_len=80, enable_prefix_caching=prefix_caching, async_scheduling=True, **tight
    ) as llm:
        results = llm.generate(prompts, SamplingParams(**SETTINGS | {"max_tokens": 24}))
        assert metric(llm, "num_preemptions") > 0
    for result, image in zip(results, images, strict=True):
        tiny.check(result, images=[image])


@pytest.fixture(scope="module")
def llm(qwen):
    with qwen.engine(block_size=4, limit_mm_per_prompt={"image": 2}) as llm:
        yield llm


def test_the_prefix_cache_stops_at_an_image_that_differs(qwen, llm, picture):
    def run(image, salt=None, **options):
        prompt = {"prompt": f"Twelve bytes{IMAGE} and a long ending", "cache_salt": salt}
        prompt |= {"multi_modal_data": {"image": image}, "mm_processor_kwargs": options}
        return llm.generate(prompt, GREEDY)[0]

    wide = picture(24, 16)
    tall = Image.frombytes("RGB", (16, 24), wide.tobytes())
    calls, first = count_encodings(llm), run(wide)
    assert run(wide.copy()).num_cached_tokens > len(first.prompt_token_ids) - 5 and len(calls) == 1
    for image in tall, picture(24, 16, seed=1):
        result = run(image)
        assert (result.prompt_token_ids, result.num_cached_tokens) == (first.prompt_token_ids, 12)
        qwen.check(result, images=[image])
    assert run(wide, salt="another key").num_cached_tokens == 0 and len(calls) == 4
    smaller = run(wide, max_pixels=128)
    assert len(smaller.prompt_token_ids) < len(first.prompt_token_ids)
    qwen.check(smaller, images=[wide], size={"shortest_edge": 64, "longest_edge": 128})


def test_files_as_qwen_published_them(qwen, picture, tmp_path):
    """Those have one flat config, the older rotary settings, and a template in a JSON file."""
    folder = shutil.copytree(qwen.folder, tmp_path / "older")
    config = json.loads((folder / "config.json").read_text())
    text = config.pop("text_config")
    rotary = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rotary["mrope_section"]}
    older = {
        "config.json": text
        | config
        | {"rope_theta": rotary["rope_theta"], "rope_scaling": scaling},
        "chat_template.json": {"chat_template": qwen.processor.chat_template},
        "preprocessor_config.json": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "processor_class": "Qwen2_5_VLProcessor",
            "min_pixels": 64,
            "max_pixels": 4096,
            "patch_size": 4,
        },
    }
    for name in "chat_template.jinja", "processor_config.json":
        (folder / name).unlink()
    for name, content in older.items():
        (folder / name).write_text(json.dumps(content))
    with LLM(folder, device="cpu", dtype="float32", data_parallel_size=2) as llm:
        result = llm.chat([user(picture(90, 90), "What?")], GREEDY)[0]
    qwen.check(result, images=[picture(90, 90)])


def test_an_image_as_an_array_or_beside_token_ids(qwen, llm, picture):
    image, ids = picture(), qwen.processor.tokenizer.encode(f"A{IMAGE}")
    for given in np.asarray(image), torch.tensor(np.asarray(image)).permute(2, 0, 1), [image]:
        prompt = {"prompt": f"A{IMAGE}", "prompt_token_ids": ids}
        qwen.check(
            llm.generate(prompt | {"multi_modal_data": {"image": given}}, GREEDY)[0], images=[image]
        )


def test_a_placeholder_that_a_message_spells_stays_text(qwen, llm, picture):
    result = llm.chat([user("Not <|image_pad|> but", picture(8, 8))], GREEDY)[0]
    assert result.prompt_token_ids.count(qwen.model.config.image_token_id) == 1
    assert b"<|image_pad|>" in bytes(token for token in result.prompt_token_ids if token < 256)


def test_labels_follow_an_image(llm, picture):
    chat = [user(picture(), "Which?")]
    first = llm.chat(chat, SamplingParams(max_tokens=1, allowed_token_ids=[65], logprobs=0))[0]
    other = llm.chat(chat, SamplingParams(max_tokens=1, allowed_token_ids=[66], logprobs=0))[0]
    odds = np.exp(first.outputs[0].cumulative_logprob - other.outputs[0].cumulative_logprob)
    choice = Labeller(llm, ["A", "B"]).choose([chat])[0]
    assert choice.probabilities["A"] == pytest.approx(odds / (1 + odds), abs=1e-4)


@pytest.mark.parametrize(
    ("text", "count", "more", "message"),
    [
        (IMAGE, 0, {}, "0 image items, and 1 of the token <|image_pad|>"),
        (None, 0, {"prompt_token_ids": [1, 260]}, "0 image items, and 1 of the token"),
        ("No place", 1, {}, "1 image items, and 0 of the token"),
        (IMAGE * 3, 3, {}, "limit_mm_per_prompt allows 2"),
        (IMAGE, 1, {"mm_processor_kwargs": {"max_pixel": 1}}, "has no 'max_pixel'"),
        (IMAGE, 1, {"mm_processor_kwargs": {"min_pixels": 10**9}}, "may be 4096 at most"),
        (IMAGE, 1, {"mm_processor_kwargs": {"max_pixels": "9"}}, "must be above 0"),
        (IMAGE, 1, {"mm_processor_kwargs": {"patch_size": 8}}, "Give patch_size to the engine"),
        (IMAGE, 0, {"multi_modal_data": {"images": b""}}, "and no 'images'"),
        (IMAGE, 0, {"multi_modal_data": {"image": torch.ones(3, 64)}}, "must be a PIL image"),
        ("x" * 510 + IMAGE, 1, {}, "the context holds 512"),
    ],
)
def test_a_bad_prompt_is_named(llm, picture, text, count, more, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        llm.generate({"prompt": text, "multi_modal_data": {"image": [picture()] * count}} | more)


def test_a_missing_decoder_is_named(tiny_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "corellm_mistral", None)
    with pytest.raises(ModelLoadError, match="plugin corellm_mistral, which is not installed"):
        tiny_of("llava").engine()


def test_an_image_is_never_dropped_or_cut(qwen, llm, tiny, picture):
    with pytest.raises(ValueError, match="may leave out an item in some roles"):
        llm.chat([user("Look"), user("Here", picture()) | {"role": "tool"}])
    with pytest.raises(ValueError, match="truncate_prompt_tokens cannot cut"):
        llm.chat([user(picture())], SamplingParams(truncate_prompt_tokens=20))
    prompt = {"prompt": IMAGE, "multi_modal_data": {"image": picture()}}
    with qwen.engine(runner="pooling") as pooling, pytest.raises(ValueError, match="only text"):
        pooling.embed(prompt)
    with LLM(tiny, device="cpu") as plain, pytest.raises(ValueError, match="takes only text"):
        plain.chat([user(picture(), "What is this?")])


@pytest.mark.parametrize("split", [{}, *SPLITS], ids=str)
def test_an_encoder_that_fails_ends_its_own_request_and_caches_nothing(qwen, picture, split):
    def fail_once(worker):
        def encode(payload):
            del model.encode
            raise torch.OutOfMemoryError

        if worker.rank == len(split):
            (model := worker.get_model()).encode = encode

    chats = [[user("Some shared words", picture())], [user("Some shared words, and no image")]]
    options = {"block_size": 4, "max_num_batched_tokens": 16, "async_scheduling": True}
    with qwen.engine(**split, **options) as llm:
        llm.collective_rpc(fail_once)
        broken, text = llm.chat(chats, GREEDY)
        again = llm.chat(chats[0], GREEDY)[0]
    assert "failed to encode" in broken.error
    qwen.check(text)
    qwen.check(again, images=[picture()])


def test_items_that_outgrow_the_cache_are_still_encoded_once(qwen, picture, monkeypatch):
    monkeypatch.setattr("corellm.core.execution.encodings._LEAST_ROOM", 1)
    with qwen.engine(max_num_batched_tokens=16) as llm:
        calls = count_encodings(llm)
        llm.chat([[user(picture(64, 64, seed))] for seed in range(2)], GREEDY)
    assert len(calls) == 2


@pytest.mark.parametrize(
    "options", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}]
)
def test_the_decoder_alone(tiny_of, picture, options):
    tiny = tiny_of("llava")
    with tiny.engine(**options) as llm:
        assert llm.apply_model(lambda model: hasattr(model, "tower")) == [False]
        tiny.check(llm.chat([user("Only text")], GREEDY)[0])
        with pytest.raises(ValueError, match=next(iter(options))):
            llm.chat([user(picture())])


@pytest.mark.parametrize("grid", [(1, 2, 2), (1, 8, 4), (3, 10, 14), (2, 2, 18)], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_windows_of_every_size_in_several_frames(qwen, grid, device):
    visual, grid = qwen.model.model.visual, torch.tensor(grid)
    pixels = torch.randn(grid.prod(), visual.patch_embed.proj.weight[0].numel())
    expected = visual(pixels, grid[None]).pooler_output
    found = see(copy.deepcopy(visual).to(device), pixels.to(device), grid)
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-4)


def test_the_decoder_alone_needs_no_processor(qwen, tmp_path):
    ignored = shutil.ignore_patterns("*processor_config.json")
    folder = shutil.copytree(qwen.folder, tmp_path / "text", ignore=ignored)
    with LLM(folder, device="cpu", dtype="float32", language_model_only=True) as llm:
        qwen.check(llm.generate("Only text", GREEDY)[0])


@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_two_ranks_an_adapter_and_a_grammar(tiny_of, picture, tmp_path, split):
    tiny, image = tiny_of("qwen3_vl"), picture()
    config = peft.LoraConfig(r=4, target_modules=r".*language_model.*\.(q|o|up)_proj")
    adapted = peft.get_peft_model(copy.deepcopy(tiny.model), config).eval()
    for parameter in (each for each in adapted.parameters() if each.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path)
    guided = SamplingParams(
        **SETTINGS | {"ignore_eos": False},
        structured_outputs=StructuredOutputsParams(regex="[a-f]{4}"),
    )
    with tiny.engine(**split, enable_lora=True) as llm:
        requests = [LoRARequest("adapter", 1, str(tmp_path)), None]
        results = llm.chat([[user(image, "What?")]] * 2, [GREEDY, guided], lora_request=requests)
    tiny.check(results[0], adapted, images=[image])
    tiny.check(results[1], images=[image])
    assert re.fullmatch("[a-f]{4}", results[1].outputs[0].text)


def test_a_draft_model_that_sees_only_text(qwen, picture):
    drafts = {"model": str(qwen.folder), "num_speculative_tokens": 3, "adaptive": False}
    with qwen.engine(speculative_config=drafts) as llm:
        result = llm.chat(
            [user(picture(), "What?")], SamplingParams(**SETTINGS | {"max_tokens": 40})
        )[0]
        assert metric(llm, "spec_decode_num_draft_tokens") > 0
    qwen.check(result, images=[picture()])


def test_a_quantized_decoder(qwen, picture):
    rounded = copy.deepcopy(qwen.model)
    for layer in rounded.get_decoder().modules():
        if isinstance(layer, torch.nn.Linear):
            scales = layer.weight.abs().amax(dim=1, keepdim=True) / 448
            layer.weight.copy_((layer.weight / scales).to(torch.float8_e4m3fn).float() * scales)
    with qwen.engine(quantization="fp8") as llm:
        qwen.check(llm.chat([user(picture())], GREEDY)[0], rounded, images=[picture()])


def test_new_weights_reach_an_image_that_was_encoded(qwen, picture):
    changed = copy.deepcopy(qwen.model)
    changed.model.visual.patch_embed.proj.weight.neg_()
    with qwen.engine() as llm:
        llm.chat([user(picture())], GREEDY)
        llm.apply_model(lambda model: model.load_weights(changed.state_dict()))
        qwen.check(llm.chat([user(picture())], GREEDY)[0], changed, images=[picture()])


@pytest.mark.parametrize("kind", ["qwen3_vl", "idefics3", "qwen2_audio"])
def test_the_largest_items_can_be_encoded_in_half_precision(tiny_of, kind):
    with tiny_of(kind).engine(dtype="bfloat16", max_image_pixels=10_000) as llm:
        spans = llm.frontend.setup.media.largest(64)
        results = llm.apply_model(lambda model: [model.encode(span.payload) for span in spans])[0]
    assert kind != "qwen3_vl" or 48 < spans[0].length <= 64
    assert spans and [r["embeds"].shape for r in results] == [(span.length, 64) for span in spans]


def tone(rate, seconds=1.0):
    return (0.5 * np.sin(np.arange(int(rate * seconds)) * 2 * np.pi * 440 / rate)).astype("float32")


def wav(samples, rate):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((2, 2, rate, 0, "NONE", ""))
        sound.writeframes((samples * 32768).astype("<i2").repeat(2).tobytes())
    return file.getvalue()


def test_sound(tiny_of):
    tiny, samples = (
        tiny_of("qwen2_audio"),
        (tone(16000) * 32768).astype("int16") / np.float32(32768),
    )

    def run(sound):
        return llm.chat([user("Hear", {"type": "audio", "audio": sound})], GREEDY)[0]

    with tiny.engine() as llm:
        for given in (samples, 16000), wav(samples, 16000):
            tiny.check(run(given), audio=[samples], sampling_rate=16000)
        tiny.check(run((tone(44100), 44100)), tolerance=0.1, audio=[samples], sampling_rate=16000)
        with pytest.raises(ValueError, match="longer than the 2 s that the model hears"):
            run(wav(tone(8000, 2.5), 8000))
        with pytest.raises(ValueError, match="too small"):
            run((samples[:200], 16000))


@needs_video
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_frames_beside_an_image(tiny_of, picture, kind):
    tiny, frames = tiny_of(kind), [picture(24, 16, seed) for seed in range(6)]
    text = f"A{IMAGE.replace('image', 'video')}B{IMAGE}C"
    with tiny.engine(max_num_batched_tokens=13) as llm:
        result = llm.generate(
            {"prompt": text, "multi_modal_data": {"image": picture(), "video": frames}}, GREEDY
        )[0]
    about = {"total_num_frames": 6, "fps": 2.0, "frames_indices": list(range(6))}
    tiny.check(
        result, images=[picture()], videos=[frames], video_metadata=[about], do_sample_frames=False
    )


@needs_video
def test_a_video_that_cannot_fit_is_refused_before_it_is_processed(llm, picture):
    prompt = {"prompt": "<|video_pad|>", "multi_modal_data": {"video": [picture(8, 8)] * 32}}
    with pytest.raises(ValueError, match="would take about 1024 tokens"):
        llm.generate(prompt | {"mm_processor_kwargs": {"min_pixels": 4096}})
