"""Stands for slow storage that all workers share: it serves four connections a second."""

import os
import socket
import time

with socket.create_server((socket.gethostbyname(os.environ["HOSTNAME"]), 7000)) as server:
    print("listening")
    while True:
        with server.accept()[0]:
            time.sleep(0.25)
