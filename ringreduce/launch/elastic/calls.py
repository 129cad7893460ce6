"""The coordinator's ends of the workers' lines."""

import select

from ringreduce.core.bootstrap.tcp import wire
from ringreduce.launch.elastic.coordinator import Coordinator
from ringreduce.launch.spawn.lines import Lines

_SECONDS_TO_SEND = 2  # Only a worker that is stopped takes that long, and it will be evicted.


class WorkerCalls:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._wires: dict[int, wire.Wire] = {}
        self._exiting: set[int] = set()

    def descriptors(self) -> list[int]:
        return [each.connection.fileno() for each in self._wires.values()]

    def tell(self, number: int, *message: object) -> None:
        if number in self._wires:
            self._wires[number].say(*message)

    def take_messages(self, lines: Lines) -> None:
        """Give the coordinator all that has come, without waiting."""
        workers = {each.number: each for each in self._coordinator.workers}
        for number, call in lines.answer(wire.PURPOSE, workers.keys() - self._wires).items():
            call.settimeout(_SECONDS_TO_SEND)
            self._wires[number] = wire.Wire(call)
        events, numbers = select.poll(), dict(zip(self.descriptors(), self._wires, strict=True))
        for descriptor in numbers:
            events.register(descriptor, select.POLLIN)
        for number in [numbers[descriptor] for descriptor, _ in events.poll(0)]:
            if (messages := self._wires[number].hear()) is None:
                # This is the first sign of a death. The keeper's report, with the cause, follows.
                if number in workers and number not in self._exiting:
                    self._coordinator.remove(workers[number], "")
                self.hang_up(number)
            for message in messages or ():
                if message == [wire.EXITING]:
                    self._exiting.add(number)
                elif number in workers:
                    self._coordinator.hear(workers[number], *message)

    def hang_up(self, number: int) -> None:
        """A worker that still lives ends itself once it notices."""
        self._exiting.discard(number)
        if found := self._wires.pop(number, None):
            found.connection.close()

    def close(self) -> None:
        for number in list(self._wires):
            self.hang_up(number)
