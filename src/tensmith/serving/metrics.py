"""What `/metrics` tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        self.running = Gauge("tensmith_requests_running", "Requests that are being computed", registry=own)
        self.waiting = Gauge("tensmith_requests_waiting", "Requests in the queue", registry=own)
        self.pages = Gauge("tensmith_cache_pages", "Pages of the key-value cache", ["state"], registry=own)
        self.replies = Counter("tensmith_replies", "Replies that have ended", ["finish_reason"], registry=own)
        self.prompt_tokens = Counter("tensmith_prompt_tokens", "Tokens of prompts", registry=own)
        self.cached_tokens = Counter("tensmith_cached_tokens", "Those that a cache had", registry=own)
        self.generated_tokens = Counter("tensmith_generated_tokens", "Tokens of replies", registry=own)
        self.first_token = Histogram(
            "tensmith_first_token_seconds", "From a request's arrival to its first token", registry=own
        )
