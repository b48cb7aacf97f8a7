"""What an exported model is: its folder, its inputs and states, and the steps that it runs."""
