"""A head's drafts, against transformers' layers run over the whole text with no cache."""

import copy
import json
import random
import shutil
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama

from corellm import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from corellm.errors import ModelLoadError
from corellm.frontend import input_processor
from corellm.plugins import Expanded
from corellm.testing import assert_matches, metric, reference_model, tiny_checkpoint
from corellm_spec_decode._head_proposer import HeadProposer
from corellm_spec_decode._pacing import PacedProposer

DRAFTS, KNOWN = 3, 258
# Among so few tokens, a random head is often right.
FEW = {"temperature": 0, "max_tokens": 14, "logprobs": 1, "ignore_eos": True}
GPU = {"device": "cuda", "gpu_memory_utilization": 0.05}
DEVICES = pytest.mark.parametrize(
    "device", [{}, pytest.param(GPU, marks=pytest.mark.gpu)], ids=["cpu", "graphs"]
)
TIGHT = {"block_size": 4, "max_num_batched_tokens": 16, "max_model_len": 64}
SPARSE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{kind}_head_dim": 8 for kind in ("key", "value")},
    **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8}
FAMILIES = {
    "qwen3_5_text": LINEAR,
    "qwen3_next": LINEAR | SPARSE | {"num_experts": 4},
    "deepseek_v3": LATENT
    | SPARSE
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1},
}


def randomized(module):
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(float(parameter.ndim == 1), 0.2)
    return module.eval()


class PlainEagle(nn.Module):
    def __init__(self, target, third, speculators):
        super().__init__()
        self.target, self.third, self.speculators = [target], third, speculators
        shape = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 2}
        self.config = config = transformers.LlamaConfig(
            vocab_size=272, num_hidden_layers=1, attn_implementation="sdpa", **shape
        )
        self.layer, self.rotary = (
            llama.LlamaDecoderLayer(config, 0),
            llama.LlamaRotaryEmbedding(config),
        )
        self.fc = nn.Linear(64 * (2 + third), 64, bias=not third)
        self.taps = [1, 2, 4] if speculators else [2, 3, 3]
        if not third:
            self.layer.input_layernorm, self.embed_tokens = nn.Identity(), nn.Embedding(272, 64)
            return
        for name in "q_proj", "k_proj", "v_proj":
            setattr(self.layer.self_attn, name, nn.Linear(128, 64, bias=False))
        self.layer.hidden_norm, self.norm = llama.LlamaRMSNorm(64), llama.LlamaRMSNorm(64)
        self.lm_head = nn.Linear(64, 3, bias=False)
        self.register_buffer("d2t", torch.tensor([7, 7, 20]))

    def read(self, ids):
        target, last = self.target[0], []
        with target.model.norm.register_forward_pre_hook(lambda _, given: last.append(given[0])):
            *inputs, normal = target(ids, output_hidden_states=True).hidden_states
        states = [*inputs, *last]
        return self.fc(torch.cat([states[i] for i in self.taps], 2)) if self.third else normal

    def predict(self, states, following):
        layer, angles = self.layer, self.rotary(states, torch.arange(states.shape[1])[None])
        if self.third:
            embedded = layer.input_layernorm(self.target[0].model.embed_tokens(following))
            x = torch.cat([embedded, normal := layer.hidden_norm(states)], 2)
            states = normal if self.speculators else states
        else:
            x = states = self.fc(torch.cat([self.embed_tokens(following), states], 2))
        x = states + layer.self_attn(x, position_embeddings=angles, attention_mask=None)[0]
        return x + layer.mlp(layer.post_attention_layernorm(x))

    def best(self, state):
        if not self.third:
            return self.target[0].lm_head(state)[:KNOWN].argmax()
        return (own := self.lm_head(self.norm(state)).argmax()) + self.d2t[own]

    def save(self, folder):
        names = [["layers.0.", "transformer."], ["midlayer.", "layers.0."]]
        prefix = names[self.third][self.speculators]
        weights = {name.replace("layer.", prefix, 1): t for name, t in self.state_dict().items()}
        config = own = self.config.to_dict() | {"architectures": ["LlamaForCausalLM"]}
        if self.speculators:
            config = {"architectures": ["Speculator"], "transformer_layer_config": own}
            config["eagle_aux_hidden_state_layer_ids"] = self.taps
            save_file(weights, folder / "model.safetensors")
        else:
            torch.save(weights, folder / "pytorch_model.bin")
        config |= {"draft_vocab_size": 3} if self.third else {}
        (folder / "config.json").write_text(json.dumps(config))
        return {"method": "eagle3" if self.third else "eagle", "model": str(folder)}


class NewerEagle(PlainEagle):
    """It has every further norm, and sees only the last five positions."""

    def __init__(self, target):
        super().__init__(target, third=True, speculators=True)
        self.fc_norm = nn.ModuleList(llama.LlamaRMSNorm(64) for _ in self.taps)
        self.input_norm = llama.LlamaRMSNorm(192)
        self.layer.self_attn.register_forward_pre_hook(self.slide, with_kwargs=True)

    def slide(self, layer, args, keywords):
        sees = torch.ones(args[0].shape[1], args[0].shape[1], dtype=torch.bool).tril().triu(-4)
        return args, keywords | {"attention_mask": sees[None, None]}

    def read(self, ids):
        states = self.target[0](ids, output_hidden_states=True).hidden_states
        normal = [norm(states[i]) for i, norm in zip(self.taps, self.fc_norm, strict=True)]
        return self.fc(self.input_norm(torch.cat(normal, 2)))

    def predict(self, states, following):
        return self.norm(super().predict(states, following))

    def best(self, state):
        return (own := self.lm_head(state).argmax()) + self.d2t[own]

    def save(self, folder):
        self.config.update({"layer_types": ["sliding_attention"], "sliding_window": 5})
        settings, file = super().save(folder), folder / "config.json"
        norms = dict.fromkeys(["norm_before_fc", "fc_norm", "norm_output"], True)
        file.write_text(json.dumps(json.loads(file.read_text()) | norms))
        return settings


class PlainMtp(nn.Module):
    def __init__(self, target):
        super().__init__()
        self.target, config = [target], copy.deepcopy(target.config)
        config.num_hidden_layers, config.first_k_dense_replace = 1, 0
        config.layer_types = ["full_attention"]
        self.whole, self.fc = type(target)(config), nn.Linear(128, 64, bias=False)
        self.norms = nn.ModuleList(copy.deepcopy(target.model.norm) for _ in range(2))

    def read(self, ids):
        return self.target[0].model(ids).last_hidden_state

    def predict(self, states, following):
        both = self.norms[0](self.target[0].model.embed_tokens(following)), self.norms[1](states)
        x = self.fc(torch.cat(both, 2))
        return self.whole.model(inputs_embeds=x, use_cache=False).last_hidden_state

    def best(self, state):
        return self.target[0].lm_head(state)[:KNOWN].argmax()

    def save(self, folder):
        self.whole.save_pretrained(folder / "layer")
        names = "mtp.", "layers.0.", "norm", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
        if "deepseek" in self.whole.config.model_type:
            names = "model.layers.2.", "", "shared_head.norm", "eh_proj", "enorm", "hnorm"
        prefix, layer, *others = names
        weights = load_file(folder / "model.safetensors")
        for name, tensor in load_file(folder / "layer/model.safetensors").items():
            if name.startswith("model.layers.0."):
                weights[prefix + layer + name.removeprefix("model.layers.0.")] = tensor
        for name, module in zip(others, (self.whole.model.norm, self.fc, *self.norms), strict=True):
            weights[f"{prefix}{name}.weight"] = module.weight.data
        save_file({name: t.clone() for name, t in weights.items()}, folder / "model.safetensors")
        return {"method": "mtp"}


@torch.no_grad()
def plain_drafts(head, text, count):
    states, following = head.read(torch.tensor([text[:-1]])), text[1:]
    for _ in range(count):
        newest = head.predict(states, torch.tensor([following]))[:, -1:]
        states, following = (
            torch.cat([states, newest], 1),
            [*following, int(head.best(newest[0, 0]))],
        )
    return following[-count:]


@pytest.fixture
def proposed(monkeypatch):
    """Each text that was drafted for, with its drafts."""
    seen, propose = [], HeadProposer.propose

    def watched(self, step):
        if (drafts := propose(self, step)) is not None:
            requests = [
                each for each, is_in in zip(step.requests, step.sampled, strict=True) if is_in
            ]
            for request, slot, own in zip(requests, step.slots[step.sampled], drafts, strict=True):
                text = self._runtime.tokens[slot, : self._runtime.lengths[slot]].tolist()
                if len(text) + DRAFTS < request.num_prompt_tokens + FEW["max_tokens"]:
                    seen.append((text, own.tolist()))
        return drafts

    monkeypatch.setattr(HeadProposer, "propose", watched)
    return seen


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("target"), num_hidden_layers=6)
    return folder, reference_model(folder)


@pytest.fixture(scope="module")
def eagle3(target, tmp_path_factory):
    torch.manual_seed(0)
    head = randomized(PlainEagle(target[1], third=True, speculators=False))
    return head, head.save(tmp_path_factory.mktemp("head"))


def engine(folder, config, **options):
    config = {"num_speculative_tokens": DRAFTS, "adaptive": False} | config
    options = {"device": "cpu", "dtype": "float32"} | TIGHT | options
    return LLM(folder, speculative_config=config, **options)


def tokens(count, seed):
    return random.Random(seed).choices(range(256), k=count)


def check(llm, head, proposed, prompts, **params):
    params = SamplingParams(allowed_token_ids=[7, 8], **FEW | params)
    results = llm.generate(prompts, params, use_tqdm=False)
    assert_matches(head.target[0], results)
    assert proposed
    for text, drafts in proposed:
        assert drafts == plain_drafts(head, text, len(drafts))
    proposed.clear()
    return results


@DEVICES
@pytest.mark.parametrize(("third", "speculators"), [(False, False), (False, True), (True, True)])
def test_each_published_layout(target, tmp_path, proposed, third, speculators, device):
    torch.manual_seed(0)
    head = randomized(PlainEagle(target[1], third, speculators))
    with engine(target[0], head.save(tmp_path), **device) as llm:
        check(llm, head, proposed, [tokens(21, 0)])


@DEVICES
@pytest.mark.parametrize(("stored", "read"), [([1, 2, 5], [2, 3, 6]), ([4, 5, 6], [4, 5, 6])])
def test_both_ways_to_name_layers_in_eagle_config(target, tmp_path, proposed, stored, read, device):
    torch.manual_seed(0)
    head = randomized(PlainEagle(target[1], third=True, speculators=False))
    head.taps, head.config.eagle_config = read, {"eagle_aux_hidden_state_layer_ids": stored}
    with engine(target[0], head.save(tmp_path), **device) as llm:
        check(llm, head, proposed, [tokens(21, 0)])


@DEVICES
def test_further_norms_and_a_window(target, tmp_path, proposed, device):
    torch.manual_seed(0)
    head = randomized(NewerEagle(target[1]))
    with engine(target[0], head.save(tmp_path), **device) as llm:
        check(llm, head, proposed, [tokens(21, 0), tokens(9, 1)])


def test_the_fallback_has_no_layers_for_eagle3_to_read(target, eagle3):
    with pytest.raises(ValueError, match="this model is not built from that"):
        engine(target[0], eagle3[1], model_impl="transformers")


@pytest.mark.parametrize(
    "mode",
    [{}, {"async_scheduling": True}, pytest.param(GPU, marks=pytest.mark.gpu)],
    ids=["cpu", "overlap", "graphs"],
)
def test_chunks_preemption_and_prefix_hits(target, eagle3, proposed, mode):
    head, config = eagle3
    with engine(target[0], config, num_gpu_blocks_override=16, **mode) as llm:
        check(llm, head, proposed, [tokens(length, length) for length in (1, 19, 8, 13)])
        assert metric(llm, "num_preemptions") > 0
        assert metric(llm, "spec_decode_num_accepted_tokens") > 0
        # The head's KV at the end of a block depends on the first token of the next.
        shared, hits = tokens(8, 99), []
        for ending in [1] * 6, [2] * 6, [2] * 7:
            hits += [r.num_cached_tokens for r in check(llm, head, proposed, [shared + ending])]
        assert hits == [0, 4, 12]


@DEVICES
def test_a_request_with_shifted_positions_leaves_a_prefix_that_others_can_use(
    target, tmp_path, proposed, monkeypatch, device
):
    """An image shifts them, for a head whose rotary embedding has axes, as Qwen3.5's has."""
    torch.manual_seed(0)
    head, shared = randomized(PlainEagle(target[1], third=False, speculators=False)), tokens(21, 0)
    head.config.rope_parameters["mrope_section"] = [4, 6, 6]
    with engine(target[0], head.save(tmp_path), **device) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(input_processor, "Expanded", partial(Expanded, position_shift=-9))
            llm.generate([[*shared, 1]], SamplingParams(max_tokens=1))
        proposed.clear()
        assert check(llm, head, proposed, [[*shared, 2]])[0].num_cached_tokens == 20


@DEVICES
def test_drafting_resumes_as_good_as_it_was(target, eagle3, proposed, monkeypatch, device):
    counts = iter([0] * 6 + [3, 0, 0, 1] + [2] * 99)
    monkeypatch.setattr(PacedProposer, "plan", lambda self, requests: next(counts))
    with engine(target[0], eagle3[1], **device) as llm:
        check(llm, eagle3[0], proposed, [tokens(30, 0), tokens(5, 1)])


@DEVICES
@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoints_own_layer(tmp_path, proposed, family, device):
    folder = tiny_checkpoint(tmp_path, family, **FAMILIES[family])
    with pytest.raises(ModelLoadError, match="saved without its MTP layer"):
        engine(folder, {"method": "qwen3_next_mtp"})
    torch.manual_seed(0)
    head = randomized(PlainMtp(reference_model(folder)))
    with engine(folder, head.save(folder), async_scheduling=True, **device) as llm:
        results = check(llm, head, proposed, [tokens(21, 0)] * 2, max_tokens=14)
    assert results[1].num_cached_tokens >= 12


@pytest.mark.filterwarnings("ignore")
def test_it_is_lossless_on_two_ranks_with_an_adapter_a_grammar_and_fp8(target, eagle3, tmp_path):
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(target[1]), settings).save_pretrained(tmp_path)
    hot = {"temperature": 1.0, "seed": 1, "max_tokens": 20}
    grammar = StructuredOutputsParams(regex="[a-c]{3}-forced-[a-c]{4}")
    params = [SamplingParams(allowed_token_ids=[7, 8, 22], **hot)] * 2
    params.append(SamplingParams(structured_outputs=grammar, **hot))
    prompts, adapters = [tokens(9, 0)] * 3, [None, LoRARequest("a", 1, str(tmp_path)), None]
    options = {"quantization": "fp8", "enable_lora": True}
    with LLM(target[0], device="cpu", **TIGHT | options) as llm:
        plain = llm.generate(prompts, params, lora_request=adapters)
    with engine(target[0], eagle3[1], tensor_parallel_size=2, **options) as llm:
        drafted = llm.generate(prompts, params, lora_request=adapters)
        assert metric(llm, "spec_decode_num_accepted_tokens") > 0
        whole = llm.apply_model(lambda model: model.model.embed_tokens.weight.shape[0])
    assert whole == [136, 136]
    assert [r["token_ids"] for r in drafted] == [r["token_ids"] for r in plain]


def test_a_head_that_does_not_fit_is_named(target, eagle3, tiny, tmp_path):
    config = eagle3[1]
    wide = tiny_checkpoint(tmp_path / "wide", hidden_size=32)
    for folder, changes, message in [
        (wide, {}, r"are \[64, 272\], and those of .* are \[32, 272\]"),
        (tiny, {}, r"reads the layers \[2, 1, -1\], and the target has 2"),
        (target[0], {"method": "eagle"}, "Use the method 'eagle3'"),
        (target[0], {"model": str(tiny)}, "has one layer, and this has 2"),
        (target[0], {"method": "mtp", "model": None}, "is of the type 'qwen3'"),
    ]:
        with pytest.raises(ModelLoadError, match=message):
            engine(folder, config | changes)
    named = shutil.copytree(config["model"], tmp_path / "EAGLE3-tiny")
    weights = torch.load(named / "pytorch_model.bin")
    torch.save(weights | {"d2t": torch.tensor([0, 0, 270])}, named / "pytorch_model.bin")
    with pytest.raises(ModelLoadError, match="d2t names ids outside"):
        engine(target[0], {"model": f"{named}/"})
