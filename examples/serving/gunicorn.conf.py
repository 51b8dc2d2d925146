"""Gunicorn's settings for `embedding_app`: one load, and the cores divided among the workers."""

import os

import tensmith

wsgi_app = "embedding_app:app"
bind = "127.0.0.1:8000"
preload_app = True
workers = 2
control_socket_disable = True

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its own threads would compete with the model's


def post_fork(server, worker):
    tensmith.threads.configure(max(tensmith.threads.count() // server.num_workers, 1))


def worker_exit(server, worker):
    if worker.pid == os.getpid():  # gunicorn also calls this in the master, for a worker that has vanished
        on_exit(server)


def on_exit(server):
    from embedding_app import model

    model.close()
