"""`fiamme waits` and `fiamme signal`."""

from fiamme import Agent, Bus


async def test_a_tenants_question_is_answered_as_the_list_says(cli):
    clerk, answers = Agent("clerk"), []

    @clerk.on("refunds")
    async def refund(order: int, ctx):
        answers.append(await ctx.wait("approval", order))

    async with Bus() as bus:
        await bus.publish("refunds", 7, tenant="acme")
        await bus.serve(clerk, until_idle=True)
        assert "--tenant" in (await cli.aside("waits")).stdout
        said = await cli.aside("signal", "approval", 7, "true", "--tenant", "acme")
        assert said.stdout == "Answered approval 7 of tenant acme.\n"
        await bus.serve(clerk, until_idle=True)
    assert answers == [True]
