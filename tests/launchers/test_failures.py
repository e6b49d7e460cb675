import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.launch import Launch
from autotune.launchers.boot_deadline import OVERALL_LIMIT_S, SILENCE_LIMIT_S, BootDeadline
from autotune.launchers.catalogue import catalogue
from autotune.launchers.failures import diagnose
from autotune.launchers.log import HEAD_CHARACTERS, TAIL_CHARACTERS, Log
from autotune.secrets import Secrets


def vllm_crash(error, pid=7, function="load"):
    core = f"(EngineCore pid={pid}) ERROR 05-01 10:00:0{pid} [core.py:9]"
    return f"""\
(APIServer pid=1) INFO 05-01 10:00:00 [worker.py:3] Free memory on device (110.2/119.7 GiB) on startup.
(APIServer pid=1) WARNING 05-01 10:00:00 [ops.py:2] ImportError: an optional kernel is missing
{core} EngineCore failed to start.
{core} Traceback (most recent call last):
{core}   File "/vllm/core.py", line 9, in {function}
{core}     raise ValueError("No valid attention backend found")
{core} {error}
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.
"""


@pytest.mark.parametrize(
    ("log", "cause", "blame"),
    [
        (vllm_crash("KeyError: 'layers.0'"), "KeyError: 'layers.0'", "settings"),
        (vllm_crash("AssertionError", function="unify_kv"), "AssertionError in unify_kv", "settings"),
        (
            vllm_crash("AssertionError: expected size 7==9, stride 1"),
            "AssertionError: expected size N==N, stride N",
            "cache",
        ),
        (vllm_crash("OSError: No space left on device"), "OSError: No space left on device", "machine"),
        (
            "0.00.287.394 E llama_init: V cache quantization requires flash_attn\n0.00.477.141 E main: failed\n",
            "llama_init: V cache quantization requires flash_attn",
            "settings",
        ),
        (
            "ValueError: optional\nINFO Model loading took 3 GiB\n[2026-05-01 10:00:00 TP0] RuntimeError: real\n",
            "RuntimeError: real",
            "settings",
        ),
        (
            "pydantic_core.ValidationError: 1 validation error for Config\n  Value error, k is 0 [type=value_error]\n",
            "ValidationError: Value error, k is N",
            "settings",
        ),
        ("vllm serve: error: argument --x: too big\n", "vllm serve: error: argument --x: too big", "settings"),
    ],
)
def test_the_first_real_error_is_the_cause(log, cause, blame):
    found = diagnose(log)
    assert (found.cause, found.known.blame if found.known else "settings") == (cause, blame)


OPTIONAL_IMPORT = """\
Traceback (most recent call last):
  File "/vllm/utils/import_utils.py", line 4, in _has_module
    if importlib.util.find_spec(module_name) is None:
  File "<frozen importlib.util>", line 9, in find_spec
ModuleNotFoundError: No module named 'torchcodec'
"""
STARTED = "(APIServer pid=1) INFO 05-01 10:00:00 [startup.py:9] non-default args: {}\n"
API = "(APIServer pid=1) ERROR 05-01 10:00:00 [serving.py:9] "
KILLED = "the engine's process was killed, with no error of its own"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            f"{API}Error in chat completion stream generator.\n{API}Traceback (most recent call last):\n"
            f"{API}vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.\n",
            KILLED,
        ),
        (f"{OPTIONAL_IMPORT}RuntimeError: Engine core initialization failed. See root cause above.\n", KILLED),
        ("Traceback (most recent call last):\n", None),
        (f"KeyError: 'real'\n{STARTED}", "KeyError: 'real'"),
        (f"ImportError: optional\n{STARTED}{OPTIONAL_IMPORT}KeyError: 'real'\n", "KeyError: 'real'"),
        (f"{STARTED}ValueError: survived\nINFO Model loading took 3 GiB\n", None),
        (
            "pydantic_core.ValidationError: 1 validation error for Config\nbogus\n  Unexpected keyword [type=x]\n",
            "ValidationError: bogus: Unexpected keyword",
        ),
        (
            'EngineCore failed to start.\nTraceback (most recent call last):\n  File "c.py", line 1, in f\n'
            "    raise OutOfResources(x)\ntriton.errors.OutOfResources: out of resource: threads, Required: 2048.\n",
            "triton.errors.OutOfResources: out of resource: threads, Required: N.",
        ),
        ('  File "c.py", line 1, in f\n    raise x\nnew.Oddity: never seen\n', "new.Oddity: never seen"),
        (
            "OSError: [Errno 5] fp8_e4m3 of Qwen3.6-35B needs 4,096\n",
            "OSError: [Errno 5] fp8_e4m3 of Qwen3.6-35B needs N",
        ),
    ],
)
def test_an_echo_or_an_error_that_was_survived_is_never_the_cause(log, cause):
    assert diagnose(log).cause == cause


DRAFTER = ("--speculative-config", '{"method":"dflash","model":"org/drafter","num_speculative_tokens":7}')
UNKNOWN = "ValueError: Model architectures ['DFlashDraftModel'] are not supported for now."
PAGES = '  File "k.py", line 2, in unify_kv_cache_spec_page_size\n    assert same\nAssertionError'
IN_THE_DRAFTER = """\
  File "gpu_model_runner.py", line 5, in load_model
    self.drafter.load_model(self.model)
  File "parameter.py", line 9, in load_merged_column_weight
    assert param_data.shape == loaded_weight.shape
"""
BAD_KEY = "ValidationError: 1 validation error for SpeculativeConfig\n{}\n  Unexpected keyword argument [type=x]"
SAMPLING = ("--speculative-config", '{"method":"mtp","num_speculative_tokens":2,"draft_sample_method":"probabilistic"}')
THE_DRAFTER = ("speculative_method", "speculative.model", "model", "image")


@pytest.mark.parametrize(
    ("log", "flags", "knobs", "said", "unsaid"),
    [
        (UNKNOWN, DRAFTER, THE_DRAFTER, "newer image", "KV"),
        (UNKNOWN, (), ("model", "image"), "newer image", "drafter"),
        (f"{IN_THE_DRAFTER}AssertionError", DRAFTER, THE_DRAFTER, "no token count", "KV"),
        (f"{IN_THE_DRAFTER}RuntimeError: CUDA out of memory", DRAFTER, (), "memory share", "no token count"),
        (BAD_KEY.format("draft_sample_method"), SAMPLING, ("speculative.draft_sample_method",), "that key", "KV"),
        (BAD_KEY.format("of_another_flag"), SAMPLING, (), "that key", "KV"),
        (PAGES, ("--kv-cache-dtype", "fp8"), ("kv_cache_dtype",), "16-bit", "drafter"),
        (
            "ValueError: No available memory for the cache blocks",
            ("--kv-cache-dtype", "fp8"),
            (),
            "max-model-len",
            "fp8",
        ),
        ("RuntimeError: an illegal memory access was encountered", (), (), "kernel fault", "Speculation"),
        ("vllm: error: argument --kv-cache-dtype: invalid choice: 'x'", (), ("kv_cache_dtype",), "--help", "drafter"),
    ],
)
def test_blame_and_advice_fit_the_settings_that_crashed(log, flags, knobs, said, unsaid):
    found, launch = diagnose(log), Launch("vllm", "eugr", None, ("vllm", "serve", "org/model", *flags))
    advice = found.known.advice_for(launch)
    assert found.known.knobs_for(launch, found.cause) == knobs
    assert said in advice and unsaid not in advice


def test_alike_failures_have_one_cause():
    logs = [vllm_crash(f"RuntimeError: CUDA out of memory. Tried {n}.5 GiB at 0x7f00ab{n}0", n) for n in (2, 3)]
    assert {diagnose(log).cause for log in logs} == {"RuntimeError: CUDA out of memory. Tried N GiB at ..."}


def test_an_unknown_crash_shows_its_telling_lines_however_much_follows():
    found = diagnose(vllm_crash("NovelError: unheard of") + "INFO shutting down\n" * 500)
    assert found.known is None and len(found.lines) <= 12 and any("unheard of" in line for line in found.lines)


def test_the_catalogue_uses_only_known_blames():
    assert {known.blame for known in catalogue().failures} == {"settings", "cache", "cold", "machine", "memory"}


def given_up_at(limit_s, line_at, step_s):
    deadline, now = BootDeadline(limit_s, 0.0), 0.0
    while not deadline.exhausted(now):
        now += step_s
        deadline.hear(line_at(now), now)
    return now


@pytest.mark.parametrize(
    ("limit_s", "line_at", "expected_s"),
    [
        (100, lambda now: "", 100),
        (100, lambda now: f"INFO 05-01 10:00:{now % 60:02.0f} Waiting for 1 engine to load, {now}", 100),
        (100, lambda now: f"Loading shards: {now}/300" * (now <= 150), 250),
        (100, lambda now: f"Loading shards: {now}", 400),
        (None, lambda now: "the same line", SILENCE_LIMIT_S),
        (None, lambda now: f"step {now}", OVERALL_LIMIT_S),
    ],
)
def test_only_progress_buys_a_boot_more_time(limit_s, line_at, expected_s):
    assert given_up_at(limit_s, line_at, 5) == pytest.approx(expected_s, abs=10)


@given(cut=st.integers(0, 40), padding=st.sampled_from([0, 15_990, 31_990, 70_000]))
def test_a_secret_is_scrubbed_wherever_the_output_is_cut(tmp_path_factory, cut, padding):
    path = tmp_path_factory.mktemp("log") / "trial.log"
    log, data = Log(path, Secrets({"HF_TOKEN": "private-value"}).scrub), b"\x1b[31mkey private-value\x1b[0m end"
    log.feed(b"." * padding + data[:cut])
    log.feed(data[cut:])
    log.close()
    assert path.read_text().endswith("key ${HF_TOKEN} end\n")


def test_an_endless_log_keeps_its_head_and_tail(tmp_path):
    log = Log(tmp_path / "trial.log", str)
    for data in (b"first\n", *[(b"x" * 99 + b"\n") * 5000] * 12, b"last"):
        log.feed(data)
    log.close()
    text = (tmp_path / "trial.log").read_text()
    assert text.startswith("first\n") and text.endswith("\nlast\n") and "was cut" in text
    assert len(text) < HEAD_CHARACTERS + TAIL_CHARACTERS + 100
