"""Figures that a test has checked, for the docs. `pytest -s` shows them."""

import json


def publish(region, row, cells):
    print("figures:", json.dumps({"region": region, "row": row, "cells": cells}))
