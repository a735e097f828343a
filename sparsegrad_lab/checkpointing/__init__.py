"""Trading compute for memory: forget activations in forward, and replay them in backward.

the mechanism     replay; watcher, snapshot and surroundings make it exact, and checks tests it
one function      checkpoint; grid and grid_mlp use it
op by op          the package recompute
a byte budget     budget runs a rehearsal, makes one of the plans, and returns the model fitted
  for a chain     chains: stages measures it, planners and rotor make a schedule, executor runs it
  for any module  search: blocks cuts up a recording, choices says what each does, trial checks it
  the logits      the package head
  if it fails     floor says why; assumptions and losses warn of a step that differs from the plan
"""
