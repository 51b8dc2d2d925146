"""Loads `tensmith serve` with clients that finish, leave or stall: `python -m tests.serving.soak`."""

import argparse
import json
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from tests.serving.servers import eventually, metric
from tests.serving.test_command import served

SYSTEMS = ["Be brief.", "You are a patient teacher of science. " * 30, "Answer as a pirate would. " * 12]
TOPICS = ["rain", "tides", "bread", "magnets", "sleep", "rust", "bees", "glass"]
BODIES = [
    {
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": f"Explain {topic}."}],
        "temperature": 0,
        "max_tokens": 16 + 12 * number,
        "stream": True,
    }
    for system in SYSTEMS
    for number, topic in enumerate(TOPICS)
]


def ask(port, body, habit="finishes"):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(
            "POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"}
        )
        if habit == "leaves at once":
            return None
        response = connection.getresponse()
        if habit == "leaves":
            return None
        time.sleep(10 * (habit == "stalls"))
        *events, _ = response.read().split(b"data: ")[1:]
        return "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)


def megabytes(process):
    return (
        int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024 // 10**6
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--cache-mb", default="50", help="so little that streams must wait and be pre-empted")
    options = parser.parse_args()
    with served(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "--weights=int8", f"--cache-mb={options.cache_mb}"
    ) as both:
        process, client = both
        port = client.base_url.port
        alone, before = [ask(port, body) for body in BODIES], megabytes(process)
        deadline = time.monotonic() + options.seconds

        def user(seed):
            rng, outcomes = random.Random(seed), Counter()
            while time.monotonic() < deadline:
                number = rng.randrange(len(BODIES))
                habit = rng.choice(["finishes"] * 5 + ["leaves", "leaves at once", "stalls"])
                outcomes[
                    habit if ask(port, BODIES[number], habit) in (None, alone[number]) else "differs"
                ] += 1
            return outcomes

        with ThreadPoolExecutor(options.clients) as pool:
            outcomes = sum(pool.map(user, range(options.clients)), Counter())
        eventually(
            lambda: not metric(client, "requests_running") + metric(client, 'cache_pages{state="held"}')
        )
        print(f"{dict(outcomes)}; no page is held; {before} MB before and {megabytes(process)} MB after")
    return outcomes["differs"] > 0


if __name__ == "__main__":
    sys.exit(main())
