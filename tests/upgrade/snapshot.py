"""Saves a deployment's streams and consumers as JSON, and puts them back. It uses a plain NATS client alone."""

import base64
import json
import re
import time

_NO_MESSAGE = 10037
_TIME_IN_RECORD = re.compile(r'("(?:received_at|deadline)":)([\d.]+)')
_TIME_IN_SUBJECT = re.compile(r"(\.due\.)(\d+)$")


async def api(client, path, body=None):
    reply = await client.request(f"$JS.API.{path}", json.dumps(body).encode() if body else b"", timeout=30)
    answer = json.loads(reply.data)
    assert answer.get("error", {}).get("err_code") in (None, _NO_MESSAGE), answer
    return answer


async def save(client, prefix):
    """Call it while no stage runs."""
    saved = {"saved_at": time.time(), "streams": [], "consumers": [], "messages": []}
    for stream in (await api(client, "STREAM.LIST"))["streams"]:
        name, state = stream["config"]["name"], stream["state"]
        if not name.startswith(f"{prefix.upper()}_"):
            continue
        saved["streams"].append(stream["config"])
        for consumer in (await api(client, f"CONSUMER.LIST.{name}"))["consumers"]:
            if "durable_name" in consumer["config"]:
                leased = consumer["num_ack_pending"]
                saved["consumers"].append({"stream": name, "leased": leased, "config": consumer["config"]})
        for seq in range(1, state["last_seq"] + 1):
            if message := (await api(client, f"STREAM.MSG.GET.{name}", {"seq": seq})).get("message"):
                data, headers = (base64.b64decode(message.get(part, "")).decode() for part in ("data", "hdrs"))
                # The Nats- headers were conditions on the write, and would refuse a second one.
                ours = dict(line.split(": ", 1) for line in headers.split("\r\n") if line.startswith("Headrace-"))
                saved["messages"].append(
                    {"stream": name, "seq": seq, "subject": message["subject"], "headers": ours, "data": data}
                )
    return saved


async def restore(client, saved, *, downtime_s):
    """Make the broker hold what was saved, as if the stages had stopped `downtime_s` ago.

    Records refer to each other by sequence, so each message gets its old one. Nothing in a message changes except
    the times that deadlines are reckoned from, which keeps a snapshot of any age usable.
    """
    shift_s, jetstream = time.time() - downtime_s - saved["saved_at"], client.jetstream(timeout=30)
    for config in saved["streams"]:
        await api(client, f"STREAM.CREATE.{config['name']}", config)
    for message in saved["messages"]:
        subject = _TIME_IN_SUBJECT.sub(lambda at: f"{at[1]}{int(at[2]) + int(shift_s * 1000)}", message["subject"])
        data = _TIME_IN_RECORD.sub(lambda at: f"{at[1]}{float(at[2]) + shift_s}", message["data"]).encode()
        while (seq := (await jetstream.publish(subject, data, headers=message["headers"] or None)).seq) < message[
            "seq"
        ]:
            await api(client, f"STREAM.MSG.DELETE.{message['stream']}", {"seq": seq, "no_erase": True})
        assert seq == message["seq"]
    for consumer in saved["consumers"]:
        path = f"{consumer['stream']}.{consumer['config']['durable_name']}"
        await api(
            client, f"CONSUMER.DURABLE.CREATE.{path}", {"stream_name": consumer["stream"], "config": consumer["config"]}
        )
        pulls = await jetstream.pull_subscribe_bind(consumer["config"]["durable_name"], consumer["stream"])
        for _ in range(consumer["leased"]):  # Taken and never acked, as by the worker that died.
            await pulls.fetch(timeout=30)


def stored(saved, log, id):
    """What the stream `out`, `results` or `tokens` held for a request."""
    return [json.loads(each["data"]) for each in saved["messages"] if each["subject"].endswith(f".{log}.default.{id}")]
