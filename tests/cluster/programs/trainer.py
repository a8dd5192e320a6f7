"""Reads "train" for ever. The argument is the seconds that it spends on each step."""

import sys
import time

import feedline as fl

with fl.Loader("train", repeat=True) as loader:
    for _ in loader:
        time.sleep(float(sys.argv[1]))
