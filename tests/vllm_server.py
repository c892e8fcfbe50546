"""A server on loopback that speaks vLLM's protocol, with a tiny Qwen2.5-VL behind it in plain transformers and peft."""

import argparse
import base64
import io
import json
import os
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import peft
import torch
import transformers
from PIL import Image

_DEV_ROUTES = ("/server_info", "/pause", "/resume", "/collective_rpc", "/reset_", "/sleep", "/wake_up", "/is_sleeping")
_ONE_AT_A_TIME = threading.Lock()  # over all servers, since from_pretrained patches transformers while it runs


class Refused(Exception):
    pass


@dataclass
class Vllm:
    """The fields are the server's settings. `calls` has each request's route and body, and the answer."""

    folder: object
    scale_out: bool = True
    dev_mode: bool = True
    lora_updating: bool = True
    logprobs_mode: str = "processed_logprobs"
    generation_config: str = "vllm"
    max_lora_rank: int = 16
    max_model_len: int = 32768
    applies_adapters: bool = True
    sleep_mode: bool = False
    processor_arguments: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)

    def __post_init__(self):
        self.processor = transformers.AutoProcessor.from_pretrained(self.folder, **self.processor_arguments)
        self.model, self.adapters, self.paused, self.stale = self.load(self.folder), {}, False, set()
        self.asleep = False

    def load(self, folder):
        return transformers.AutoModelForImageTextToText.from_pretrained(folder, use_kernels=False).eval()

    def answer(self, route, body):
        if (route.startswith(_DEV_ROUTES) and not self.dev_mode) or ("lora" in route and not self.lora_updating):
            raise Refused(404, "Not Found")
        if self.asleep and route not in ("/sleep", "/wake_up", "/is_sleeping"):
            raise Refused(500, "The weights are not on the GPU.")
        match route:
            case "/sleep" | "/wake_up":
                assert self.sleep_mode
                self.asleep = route == "/sleep"
            case "/is_sleeping":
                return {"is_sleeping": self.asleep}
            case "/v1/models":
                base = {"id": "tiny", "max_model_len": self.max_model_len, "parent": None}
                return {"data": [base, *({"id": name, "parent": "tiny"} for name in self.adapters)]}
            case "/server_info":
                model = {"logprobs_mode": self.logprobs_mode, "generation_config": self.generation_config}
                lora = {"max_lora_rank": self.max_lora_rank, "enable_tower_connector_lora": False}
                variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": self.lora_updating}
                return {"vllm_config": {"model_config": model, "lora_config": lora}, "vllm_env": variables}
            case "/inference/v1/generate":
                return self.generate(body)
            case "/detokenize":
                return {"prompt": self.processor.tokenizer.decode(body["tokens"])}
            case "/v1/load_lora_adapter":
                if body["lora_name"] in self.adapters:
                    raise Refused(400, "It is loaded already.")
                self.adapters[body["lora_name"]] = peft.PeftModel.from_pretrained(
                    self.load(self.folder), body["lora_path"]
                )
            case "/v1/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
            case "/pause" | "/resume":
                self.paused = route == "/pause"
            case "/collective_rpc":
                assert self.paused and body["method"] == "reload_weights"
                self.model, self.stale = self.load(body["kwargs"]["weights_path"]), {"prefix", "encoder"}
            case _:
                self.stale.remove(route.removeprefix("/reset_").removesuffix("_cache"))
                return {"success": True} if "prefix" in route else None
        return None

    @torch.no_grad()
    def generate(self, body):
        if not self.scale_out:
            raise Refused(403, "Forbidden")
        if body["model"] not in ("tiny", *self.adapters):
            raise Refused(404, "No such model.")
        assert not self.paused and not self.stale
        model, settings = self.adapters.get(body["model"], self.model), body["sampling_params"]
        prompt, pixels = self.expand(body)
        if settings.get("prompt_logprobs") == 0:
            row = torch.tensor([prompt])
            kinds = {"mm_token_type_ids": (row == self.processor.image_token_id).long()} if pixels else {}
            scores = model(input_ids=row, **pixels, **kinds, use_cache=False).logits[0].log_softmax(-1)
            scored = [{token: {"logprob": scores[at, token].item()}} for at, token in enumerate(prompt[1:])]
            choice = {"index": 0, "token_ids": [int(scores[-1].argmax())], "finish_reason": "length"}
            return {"choices": [choice], "prompt_token_ids": prompt, "prompt_logprobs": [None, *scored]}
        ids, entries, draws = [], [], torch.Generator().manual_seed(settings["seed"])
        assert settings["detokenize"] or not settings.get("stop")

        def has_stopped():
            text = self.processor.decode(ids)
            return set(ids) & set(settings["stop_token_ids"]) or any(stop in text for stop in settings.get("stop", ()))

        while len(ids) < settings["max_tokens"] and not has_stopped():
            row = torch.tensor([prompt + ids])
            kinds = {"mm_token_type_ids": (row == self.processor.image_token_id).long()} if pixels else {}
            with nullcontext() if self.applies_adapters or model is self.model else model.disable_adapter():
                raw = model(input_ids=row, **pixels, **kinds, use_cache=False).logits[0, -1]
            logits = raw.clone()
            for token, bias in (settings["logit_bias"] or {}).items():
                logits[int(token)] += bias
            policy = (logits / (settings["temperature"] or 1)).log_softmax(-1)
            ids.append(
                int(policy.exp().multinomial(1, generator=draws) if settings["temperature"] else policy.argmax())
            )
            reported = policy if self.logprobs_mode == "processed_logprobs" else raw.log_softmax(-1)
            entries.append({"token_id": ids[-1], "logprob": reported[ids[-1]].item()})
        reason = "stop" if has_stopped() else "length"
        choice = {"index": 0, "token_ids": ids, "logprobs": {"content": entries}, "finish_reason": reason}
        return {"choices": [choice], "prompt_token_ids": prompt}

    def expand(self, body):
        urls = [part["url"].removeprefix("data:image/png;base64,") for part in body.get("content_parts", ())]
        images, mark = [Image.open(io.BytesIO(base64.b64decode(url))) for url in urls], self.processor.image_token_id
        assert body["token_ids"].count(mark) == len(images)
        pixels = dict(self.processor.image_processor(images, return_tensors="pt")) if images else {}
        lengths = iter(int(grid.prod()) // 4 for grid in pixels.get("image_grid_thw", ()))
        return [one for token in body["token_ids"] for one in [token] * (next(lengths) if token == mark else 1)], pixels


@contextmanager
def serving(vllm, port=0):
    """Gives its address."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body, status = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null"), 200
            with _ONE_AT_A_TIME:
                try:
                    answer = vllm.answer(urlsplit(self.path).path, body)
                except Refused as refusal:
                    status, answer = refusal.args[0], {"error": {"message": refusal.args[1]}}
                vllm.calls.append((self.path, body, answer))
            content = b"" if answer is None else json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = respond

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def main():
    """Stands in for `vllm serve`. It prints its process id, and then each request's route."""
    parser = argparse.ArgumentParser()
    for name in ("command", "model", "--host", "--logprobs-mode", "--generation-config", "--dtype"):
        parser.add_argument(name)
    for name in ("--port", "--max-model-len", "--max-lora-rank"):
        parser.add_argument(name, type=int, default=0)
    for name in ("--enable-sleep-mode", "--enable-scale-out", "--enable-lora"):
        parser.add_argument(name, action="store_true")
    parser.add_argument("--gpu-memory-utilization", type=float)
    flags = parser.parse_args()
    assert (flags.command, flags.host) == ("serve", "127.0.0.1")

    class Printed(list):
        def append(self, call):
            print("route", call[0], flush=True)

    print("pid", os.getpid(), flush=True)
    vllm = Vllm(
        flags.model,
        flags.enable_scale_out,
        dev_mode=os.environ.get("VLLM_SERVER_DEV_MODE") == "1",
        lora_updating=flags.enable_lora and os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "1",
        sleep_mode=flags.enable_sleep_mode,
        calls=Printed(),
        **{
            name: vars(flags)[name] for name in ("logprobs_mode", "generation_config", "max_lora_rank", "max_model_len")
        },
    )
    with serving(vllm, flags.port):
        threading.Event().wait()


if __name__ == "__main__":
    main()
