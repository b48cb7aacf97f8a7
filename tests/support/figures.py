"""Figures that a test has checked, for docs/performance.md. `pytest -s` shows them."""

import json


def publish(region, row, cells):
    print("figures:", json.dumps({"region": region, "row": row, "cells": cells}))
