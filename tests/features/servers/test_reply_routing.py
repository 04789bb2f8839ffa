import asyncio

from keelson_mcp.contract.caller import Caller, NoChannel
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.servers.reply_routing import ReplyRouter


class Client(NoChannel):
    def __init__(self, seat=None):
        self.heard, self.asked = [], asyncio.Queue()
        self.call = Call("tool", {}, Caller("client", "test", None, {}, self, seat or object()), self)

    def notify(self, method, params):
        self.heard.append(params)

    async def ask(self, method, params):
        self.asked.put_nowait(params)
        return await asyncio.Future() if params.get("stall") else {}


async def test_the_end_of_a_url_elicitation_goes_to_the_client_that_was_sent_there():
    audience, sent, other = ReplyRouter(lambda: None, []), Client(), Client()
    audience.enter(1, sent.call)
    await audience.ask("elicitation/create", {"elicitationId": "e"})
    audience.leave(1, finished=True)
    audience.enter(2, other.call)
    audience.completed({"elicitationId": "e"})
    assert (sent.heard, other.heard) == ([{"elicitationId": "e"}], [])


async def test_an_abandoned_question_does_not_silence_the_other_callers_at_its_seat():
    seat = object()
    audience, gone, later = ReplyRouter(lambda: None, []), Client(seat), Client(seat)
    audience.enter(1, gone.call)
    abandoned = asyncio.create_task(audience.ask("elicitation/create", {"stall": True}))
    await gone.asked.get()
    audience.enter(2, later.call)
    await audience.ask("elicitation/create", {"message": "?"})
    assert later.asked.get_nowait() == {"message": "?"}
    abandoned.cancel()
