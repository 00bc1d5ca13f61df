"""A session that gets its tokens through a lookout, as a live one does."""

import numpy as np

from haltline.monitor.lookout import Lookout
from haltline.monitor.session import Release


class Seated:
    def __init__(self, session, width, lookout=None):
        self.session, self.lookout, self.fed = session, lookout or Lookout(width), 0
        self.seat = self.lookout.seat(self.feed)

    def offer(self, frame):
        """A frame of one token."""
        if frame.ending or not frame.start:
            self.feed(frame)
        else:
            values = np.float32([[*frame.states[0], frame.margins[0]]])
            tokens = frame.token_ids or [7]
            self.lookout.advance([self.seat.number], [frame.start], tokens, values)

    def feed(self, frame):
        self.fed += 1
        self.tell(self.session.feed, frame)

    def tell(self, method, *arguments):
        if calm := self.seat.take():
            self.session.take_calm(calm)
        method(*arguments)
        self.seat.expect(self.session.steps, self.session.calm)

    @property
    def released(self):
        if self.seat.marked and not self.session.is_decided:
            return max(0, self.seat.marked - self.session.lag)
        return self.session.released

    @property
    def outcome(self):
        return self.session.outcome if self.session.is_decided else Release(self.released)
