"""Plain TensorFlow. For each line of input, it trains for an epoch, and pauses halfway for another line."""

import sys

import tensorflow as tf

RECORDS = 400

dataset = tf.data.Dataset.range(RECORDS).map(lambda i: (i, 3.0 * tf.cast(i, tf.float32) / RECORDS)).batch(4)
dataset = dataset.apply(
    tf.data.experimental.service.distribute(
        processing_mode=tf.data.experimental.service.ShardingPolicy.DYNAMIC, service=f"grpc://{sys.argv[1]}"
    )
)
slope = tf.Variable(0.0)


@tf.function
def train(ids, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((slope * tf.cast(ids, tf.float32) / RECORDS - targets) ** 2)
    slope.assign_sub(0.3 * tape.gradient(loss, slope))


while sys.stdin.readline():
    seen = []
    for step, (ids, targets) in enumerate(dataset):
        train(ids, targets)
        seen += ids.numpy().tolist()
        if step == 20:
            print("in the middle")
            sys.stdin.readline()
    print(f"epoch: {len(seen)} records, {len(set(seen))} distinct, slope {slope.numpy():.2f}")
