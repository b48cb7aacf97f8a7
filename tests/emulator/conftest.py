import pytest
from cuda.bindings import driver

import emulator
from emulator.harness import call


@pytest.fixture(autouse=True)
def use_card():
    """Gives each test a context of its own on the sm_90 card, and a function that moves it to another card."""
    if emulator.real_gpu():
        pytest.skip("a process can hold only one driver, and this one uses the GPU's (see KVPLUG_TEST_EMULATOR)")
    emulator.load()
    call(driver.cuInit, 0)
    contexts = []

    def use(architecture):
        contexts.append(call(driver.cuCtxCreate, None, 0, emulator.CARDS[architecture]))
        return contexts[-1]

    use(90)
    yield use
    for context in reversed(contexts):
        call(driver.cuCtxDestroy, context)
