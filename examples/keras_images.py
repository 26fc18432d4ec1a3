"""Trains a Keras classifier on a folder of images, and resumes in mid-epoch if it is started again.

    python examples/keras_images.py IMAGES CHECKPOINTS

IMAGES has the folders train/ and test/, and each of those a folder of JPEGs or PNGs for each class.
"""

import sys
from pathlib import Path

import keras
import tensorflow as tf

import towerfeed

SIZE, BATCH_SIZE, EPOCHS = 32, 32, 4


def main(images: Path, checkpoints: str) -> None:
    classes = sorted(folder.name for folder in (images / "train").iterdir() if folder.is_dir())
    augment = keras.Sequential([keras.layers.RandomFlip("horizontal"), keras.layers.RandomTranslation(0.1, 0.1)])

    def decode(path: tf.Tensor, content: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image = tf.io.decode_image(content, channels=3, expand_animations=False)
        return tf.image.resize(image, [SIZE, SIZE]) / 255, tf.argmax(tf.strings.split(path, "/")[-2] == classes)

    train, test = (
        towerfeed.read_files(images / part / "*/*", with_paths=True).map(decode) for part in ("train", "test")
    )
    train = train.shuffle().map(lambda image, label: (augment(image[None], training=True)[0], label))

    strategy = tf.distribute.MirroredStrategy()
    with strategy.scope():
        model = keras.Sequential(
            [
                keras.Input([SIZE, SIZE, 3]),
                keras.layers.Conv2D(16, 3, strides=2, activation="relu"),
                keras.layers.GlobalMaxPooling2D(),
                keras.layers.Dense(len(classes), activation="softmax"),
            ]
        )
        model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])

    with towerfeed.local(workers=2) as service:
        towers = strategy.num_replicas_in_sync
        training = service.feed(train.batch(BATCH_SIZE), epochs=EPOCHS, towers=towers)
        testing = service.feed(test.batch(BATCH_SIZE), towers=towers)
        towerfeed.keras.fit(model, training, validation=testing, checkpoint_dir=checkpoints, checkpoint_steps=100)
        print(f"Accuracy: {towerfeed.keras.evaluate(model, testing, verbose=0)['accuracy']:.1%}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2])
