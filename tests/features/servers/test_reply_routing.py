import asyncio

from keelson_mcp.contract.caller import Caller, NoChannel
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.servers.reply_routing import ReplyRouter


class Client(NoChannel):
    def __init__(self, session=None):
        self.notified, self.asked = [], asyncio.Queue()
        self.call = Call("tool", {}, Caller("client", "test", None, {}, self, session or object()), self)

    def notify(self, method, params):
        self.notified.append(params)

    async def ask(self, method, params):
        self.asked.put_nowait(params)
        return await asyncio.Future() if params.get("stall") else {}


async def test_the_end_of_a_url_elicitation_goes_to_the_client_that_was_sent_there():
    router, sent, other = ReplyRouter(lambda: None, []), Client(), Client()
    router.enter(1, sent.call)
    await router.ask("elicitation/create", {"elicitationId": "e"})
    router.leave(1, finished=True)
    router.enter(2, other.call)
    router.completed({"elicitationId": "e"})
    assert (sent.notified, other.notified) == ([{"elicitationId": "e"}], [])


async def test_an_abandoned_question_does_not_silence_the_other_callers_of_its_session():
    session = object()
    router, gone, later = ReplyRouter(lambda: None, []), Client(session), Client(session)
    router.enter(1, gone.call)
    abandoned = asyncio.create_task(router.ask("elicitation/create", {"stall": True}))
    await gone.asked.get()
    router.enter(2, later.call)
    await router.ask("elicitation/create", {"message": "?"})
    assert later.asked.get_nowait() == {"message": "?"}
    abandoned.cancel()
