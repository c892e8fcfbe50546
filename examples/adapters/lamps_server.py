"""Serves `Lamps` by VAGEN's protocol: `python examples/adapters/lamps_server.py PORT [MAX_SESSIONS]`.

It needs fastapi, python-multipart and uvicorn. If GYM_API_KEY is set, it asks for that key.
"""

import io
import json
import os
import sys
import uuid
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, Form, Header, HTTPException, Response
from lamps import Lamps

MAX_SESSIONS = int(sys.argv[2]) if len(sys.argv) > 2 else 64
sessions: dict[str, Lamps] = {}


def check_key(x_api_key: Annotated[str | None, Header()] = None) -> None:
    if os.environ.get("GYM_API_KEY") and x_api_key != os.environ["GYM_API_KEY"]:
        raise HTTPException(401, "wrong key")


app = FastAPI()


def reply(seen: dict, **fields: object) -> Response:
    parts = [("data", "application/json", json.dumps({"obs": seen["obs_str"], **fields}).encode())]
    for picture in seen.get("multi_modal_input", {}).get("<image>", []):
        picture.save(png := io.BytesIO(), "PNG")
        parts.append(("images", "image/png", png.getvalue()))
    boundary = uuid.uuid4().hex
    head = '--{}\r\nContent-Disposition: form-data; name="{}"\r\nContent-Type: {}\r\n\r\n'
    body = b"".join(head.format(boundary, name, kind).encode() + content + b"\r\n" for name, kind, content in parts)
    return Response(body + f"--{boundary}--\r\n".encode(), media_type=f'multipart/mixed; boundary="{boundary}"')


@app.get("/health")
async def health() -> dict:
    return {"ok": True, "sessions": list(sessions)}


@app.post("/connect", dependencies=[Depends(check_key)])
async def connect(data: Annotated[str, Form()]) -> Response:
    if len(sessions) >= MAX_SESSIONS:
        raise HTTPException(503, "all sessions are taken")
    request, session = json.loads(data), uuid.uuid4().hex
    sessions[session] = Lamps(request["env_config"])
    seen, info = await sessions[session].reset(request["seed"])
    return reply(seen, session_id=session, info=info)


@app.post("/call", dependencies=[Depends(check_key)])
async def call(data: Annotated[str, Form()]) -> Response:
    request = json.loads(data)
    if (game := sessions.get(request["session_id"])) is None:
        raise HTTPException(404, "no such session")
    match request["method"]:
        case "system_prompt":
            return reply(await game.system_prompt())
        case "reset":
            seen, info = await game.reset(request["params"]["seed"])
            return reply(seen, info=info)
        case "step":
            seen, reward, done, info = await game.step(request["params"]["action_str"])
            return reply(seen, reward=reward, done=done, info=info)
        case "close":
            await sessions.pop(request["session_id"]).close()
            return reply({"obs_str": ""})
    raise HTTPException(404, "no such method")


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
