import asyncio
import json
import os
from subprocess import PIPE


async def run_node(folder, *arguments, stdin="", **environment):
    """The exit status, the output and the errors."""
    process = await asyncio.create_subprocess_exec(
        "node",
        *arguments,
        cwd=folder,
        env=os.environ | environment,
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
    )
    output, errors = await process.communicate(stdin.encode())
    return process.returncode, output.decode(), errors.decode()


async def evaluate(folder, script, given):
    """Run the body of an async JavaScript function of `given`, with JSON in and out."""
    program = f"""
        import {{ readFileSync }} from "node:fs";
        const main = async (given) => {{ {script} }};
        console.log(JSON.stringify(await main(JSON.parse(readFileSync(0, "utf8")))));
    """
    status, output, errors = await run_node(
        folder, "--input-type=module", "--eval", program, stdin=json.dumps(given)
    )
    assert status == 0, errors
    return json.loads(output)
