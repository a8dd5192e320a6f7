"""Plain TensorFlow. For each line of input, it reads an epoch, and pauses on the way for another line."""

import sys

import tensorflow as tf

service = tf.data.experimental.service
dataset = service.from_dataset_id(service.ShardingPolicy.DYNAMIC, f"grpc://{sys.argv[1]}", "train")

while sys.stdin.readline():
    seen = []
    for step, batch in enumerate(dataset):
        seen += batch["id"].numpy().tolist()
        if step == 10:
            print("in the middle")
            sys.stdin.readline()
    print(f"epoch: {len(seen)} records, {len(set(seen))} distinct")
