"""In fp32 we choose the same tokens as transformers."""

import pytest
import torch
import transformers
from tiny import FAMILIES
from tiny_decoding import oracle_answers, oracle_logprobs, random_prompts, tiny_pair

from llamaloop.generate import Decoding, Generator

# With this many stop tokens, a random model's answers end at many different lengths.
STOP_IDS = (2, *range(10, 311, 14))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return tiny_pair(tmp_path_factory.mktemp("model"), eos_token_id=list(STOP_IDS))


@pytest.mark.parametrize("family", FAMILIES)
def test_cached_greedy_ids_of_each_family_past_the_sliding_window(tmp_path, family):
    generator, oracle = tiny_pair(tmp_path, family)
    prompts, lengths = random_prompts(1, 7, 40), {"max_new_tokens": 16, "min_new_tokens": 16}
    for prompt, (ours,) in zip(prompts, generator.generate(prompts, Decoding(**lengths)), strict=True):
        assert [ours.token_ids] == oracle_answers(oracle, prompt, **lengths)[0]
        assert ours.logprobs == pytest.approx(oracle_logprobs(oracle, prompt, ours.token_ids), abs=2e-5)


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_beams_and_samples_in_one_lane_keep_their_own_sliding_windows(tmp_path, family):
    generator, oracle = tiny_pair(tmp_path, family)
    (prompt,), shared = random_prompts(5), {"max_new_tokens": 20, "num_return_sequences": 3}
    beams, samples = generator.generate([prompt] * 2, [Decoding(num_beams=3, **shared), Decoding(seed=0, **shared)])
    for ours in beams + samples:
        assert ours.logprobs == pytest.approx(oracle_logprobs(oracle, prompt, ours.token_ids), abs=2e-5)


def test_glm_in_fp16_needs_no_padding_side_and_stays_finite(tmp_path):
    generator, oracle = tiny_pair(tmp_path, "glm", "float16")
    prompts = random_prompts(1, 7, 40, 200)
    results = generator.generate(prompts, Decoding(max_new_tokens=12, output_scores=True, output_hidden_states=True))
    for prompt, (ours,) in zip(prompts, results, strict=True):
        assert ours.hidden_states.dtype == torch.float16
        assert ours.scores.isfinite().all() and ours.hidden_states.isfinite().all()
        assert ours.logprobs == pytest.approx(oracle_logprobs(oracle, prompt, ours.token_ids), abs=0.03)


@pytest.mark.parametrize("settings", [{"repetition_penalty": 1.7}, {"repetition_penalty": 0.6}, {"min_new_tokens": 15}])
def test_penalised_greedy_ids(pair, settings):
    generator, oracle = pair
    prompts = [[id for id in prompt if id not in STOP_IDS] for prompt in random_prompts(20, 60, 150, 200)]
    ours, plain = (generator.generate(prompts, Decoding(max_new_tokens=20, **own)) for own in (settings, {}))
    assert ours != plain
    for prompt, (answer,) in zip(prompts, ours, strict=True):
        assert [answer.token_ids] == oracle_answers(oracle, prompt, STOP_IDS, max_new_tokens=20, **settings)[0]


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize(("length_penalty", "repetition_penalty"), [(1.0, 1.0), (0.0, 1.0), (2.0, 1.3), (-0.5, 1.0)])
def test_beams_and_their_scores(pair, early_stopping, length_penalty, repetition_penalty):
    generator, oracle = pair
    settings = {"num_beams": 4, "num_return_sequences": 3, "max_new_tokens": 18, "early_stopping": early_stopping}
    settings |= {"length_penalty": length_penalty, "repetition_penalty": repetition_penalty}
    prompts = [[id for id in prompt if id not in STOP_IDS] for prompt in random_prompts(3, 9, 30)]
    for prompt, ours in zip(prompts, generator.generate(prompts, Decoding(**settings)), strict=True):
        answers, scores = oracle_answers(oracle, prompt, STOP_IDS, **settings)
        assert [beam.token_ids for beam in ours] == answers
        assert [beam.score for beam in ours] == pytest.approx(scores, rel=1e-5)


def test_the_filters_run_in_the_order_of_transformers(pair):
    generator, oracle = pair
    prompt = [id for id in random_prompts(150)[0] if id not in STOP_IDS]
    settings = {"repetition_penalty": 1.4, "temperature": 0.7, "top_k": 60, "top_p": 0.9, "min_p": 0.15}
    ((ours,),) = generator.generate([prompt], Decoding(max_new_tokens=1, output_scores=True, **settings))
    outputs = {"output_scores": True, "return_dict_in_generate": True}
    theirs = oracle.generate(torch.tensor([prompt]), max_new_tokens=1, do_sample=True, **settings, **outputs)
    torch.testing.assert_close(ours.scores, theirs.scores[0])


@pytest.mark.slow
def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    generator = Generator.from_pretrained(name, "float32", "cpu")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    methods = [{}, {"repetition_penalty": 1.3}, {"num_beams": 3, "num_return_sequences": 2}]
    results = generator.generate([chat] * 3, [Decoding(max_new_tokens=20, **method) for method in methods])
    for method, ours in zip(methods, results, strict=True):
        answers, _ = oracle_answers(oracle, generator.encode(chat), max_new_tokens=20, **method)
        assert [completion.token_ids for completion in ours] == answers
