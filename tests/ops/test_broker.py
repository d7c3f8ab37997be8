"""The embedded broker."""

from concurrent.futures import ThreadPoolExecutor

from kombu import Connection


def connect(folder):
    return Connection(transport="apps.core.embedded_broker:Transport", transport_options={"folder": folder})


def send(folder, bodies, queue="work.default"):
    with connect(folder) as connection:
        producer = connection.Producer()
        for body in bodies:
            producer.publish(body, routing_key=queue)


def take_all(folder, queue="work.default"):
    with connect(folder) as connection:
        messages = iter(lambda: connection.default_channel.basic_get(queue, no_ack=True), None)
        return [message.payload for message in messages]


def test_many_writers_and_readers_lose_and_repeat_nothing(tmp_path):
    def read(writers):
        taken = []
        while not all(writer.done() for writer in writers):
            taken += take_all(tmp_path)
        return taken + take_all(tmp_path)

    with ThreadPoolExecutor(8) as pool:
        writers = [pool.submit(send, tmp_path, range(start, 2000, 4)) for start in range(4)]
        readers = [pool.submit(read, writers) for _ in range(4)]

    assert sorted(body for reader in readers for body in reader.result()) == list(range(2000))


def test_each_queue_keeps_its_own_messages_in_order(tmp_path):
    send(tmp_path, [1, 2, 3], "work.east")
    send(tmp_path, [4], "settle.east")

    assert take_all(tmp_path, "work.east") == [1, 2, 3]
    assert take_all(tmp_path, "settle.east") == [4]


def test_a_file_emptied_by_a_power_cut_does_not_stop_the_reader(tmp_path):
    send(tmp_path, [1, 2])
    min(tmp_path.glob("*/*.json")).write_bytes(b"")

    assert take_all(tmp_path) == [2]


def test_a_message_that_was_not_acknowledged_returns_when_its_reader_closes(tmp_path):
    send(tmp_path, [1])
    with connect(tmp_path) as connection:
        assert connection.default_channel.basic_get("work.default").payload == 1

    assert take_all(tmp_path) == [1]
