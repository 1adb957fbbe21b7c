"""The fixes, and the popular ones that do not work. Failed exercise checks leave all this out."""

from __future__ import annotations

_NO_SILENCERS = (
    "retain_graph=True will not help, and writing through .data hides the error and corrupts "
    "the gradient."
)

STALE_AFTER_STEP = (
    "Run this forward pass after the update, or take every gradient before any step.\n"
    "If its result is only a target or a record, compute it under torch.no_grad().\n"
    + _NO_SILENCERS
)
STALE_AFTER_WRITE = (
    "Change the parameter before the forward pass or after the backward pass. If this network "
    "only supplies targets, run it under torch.no_grad().\n" + _NO_SILENCERS
)
SILENT_UPDATE = (
    "Run this forward pass after the update, or take every gradient before any update.\n"
    "The missing error is no sign of health: an ordinary update here would have raised one."
)
_WRITE_A_COPY = (
    "Compute a new tensor instead (y = y * k), or make the change after the backward pass.\n"
    "Neither torch.no_grad() nor detach() protects the saved values: both write to the same memory."
)
SILENT_WRITE = {
    "": _WRITE_A_COPY,
    ".data": _WRITE_A_COPY,
    "fused": SILENT_UPDATE,
    "NumPy": (
        "Give PyTorch or NumPy a copy of its own: torch.tensor(array), or tensor.numpy().copy().\n"
        "torch.from_numpy, torch.as_tensor and detach().numpy() all share the memory."
    ),
    "ctx": (
        "Keep it with ctx.save_for_backward, which is checked, and write to a copy instead.\n"
        "Saving tensor.detach() does not help: it is the same memory."
    ),
}

WRITE_TO_LEAF = (
    "If this sets or updates the values, do it under torch.no_grad(). If it is part of the "
    "computation, make a new tensor (y = x + ...) or write to x.clone().\n"
    "Do not use .data, which also hides real mistakes, and do not rebind a parameter's name: "
    "its optimizer would keep the old tensor."
)
WRITE_TO_VIEW = (
    "Use the out-of-place form (y = y + ...), or clone() the view before writing to it.\n"
    "Neither detach() nor .data is a fix: they drop this operation from the gradient."
)
DETACH_A_VIEW = (
    "Use y = y.detach(), and keep the result.\n"
    "clone() alone is not a fix: the copy keeps the history."
)
WRITE_WITH_OUT = (
    "Drop out= and use the returned tensor, or put the call under torch.no_grad() if it is not "
    "meant to be differentiated.\nDetaching the operands cuts their gradient."
)
WRITE_TO_INFERENCE = (
    "Write to a clone() of it, or make it under torch.no_grad() in place of inference_mode().\n"
    "detach() does not help: the result is still an inference tensor."
)

CLEAR_GRADIENTS = (
    "Clear these gradients once for each update, before its first backward pass, on every path "
    "through the loop.\nA lower learning rate or clipping only hides the growing sum."
)
CLEAR_FOREIGN_GRADIENTS = (
    "Call this optimizer's zero_grad() right before the backward pass of its own loss, or limit "
    "the other pass with backward(inputs=...).\nDo not detach the network that the other loss "
    "passes through: that loss would lose its gradient."
)
WIPE_EARLIER = (
    "The order is zero_grad(), backward(), step(). Move the wipe before the backward pass or "
    "after the step.\nDo not just remove it: the gradients would then pile up."
)
WIPE_ONCE = (
    "To accumulate, clear the gradients once for each step, not once for each backward pass.\n"
    "Do not just remove the wipe: the gradients would then carry over into the next update."
)
ADD_STEP = (
    "Call this optimizer's step() between the backward pass and the wipe.\n"
    "If these parameters are meant to stay fixed, set requires_grad_(False) on them."
)

KEEP_THE_GRAPH = (
    "Keep the path from the parameters to the loss in differentiable tensor operations: "
    "torch.stack in place of torch.tensor, and no item(), numpy(), detach(), argmax or no_grad on "
    "the way. If they are meant to stay fixed, take them out of the optimizer.\n"
    "requires_grad_(True) on the result only starts a new graph: the parameters still get nothing."
)
REACH_THE_PARAMETERS = (
    "Check that backward() runs before the step, on a loss computed from these very tensors, "
    "and that they require grad.\n"
    "requires_grad_(True) on the loss only starts a new graph: the parameters still get nothing."
)
SMOOTH_THE_STEP = (
    "Use a smooth stand-in, or a straight-through estimate: x + (x.round() - x).detach().\n"
    "A higher learning rate cannot help: the gradient is exactly zero."
)
REBUILD_OPTIMIZER = (
    "Build the optimizer after the last change to the model's parameters, or hand it the new "
    "ones with add_param_group.\nrequires_grad=True is not the problem: they do get gradients."
)
ADD_TO_OPTIMIZER = (
    "Give them to an optimizer. model.parameters() misses layers in a plain list or dict: use "
    "nn.ModuleList or nn.ModuleDict.\n"
    "If they are meant to stay fixed, set requires_grad_(False), which also saves the work."
)
BUILD_ONCE = (
    "Build the layer or parameter once, in __init__, before the optimizer is made.\n"
    "Assigning it to self inside forward is not enough: each call still starts from new values."
)
OPTIMIZE_A_LEAF = (
    "Make the tensor with its final dtype, device and scale, and only then set requires_grad or "
    "wrap it in nn.Parameter.\nretain_grad() does not help: the tensor is still not a leaf."
)

KEEP_VALUES_ONLY = (
    "Keep the value without its graph: item() for a number, detach() for a tensor.\n"
    "clone(), cpu() and torch.cuda.empty_cache() all leave the graph alive."
)
EVALUATE_WITHOUT_GRAPH = (
    "Run this loop under torch.no_grad(), or keep only item() or detach() of each result.\n"
    "model.eval() does not stop the graph from being built."
)


def carried_state(name: str) -> str:
    return (
        f"If only the values of {name.split(' (')[0]} should carry over, as for a recurrent state, "
        "detach() it where the iteration ends.\n"
        "If what made it should keep learning, as for a stored code or a value derived from a "
        "parameter, keep the inputs and compute it again: detach() would stop that learning.\n"
        "retain_graph=True only swaps one error for another. clone(), writing zeros into it and "
        "multiplying it by zero all keep the history."
    )


def inplace_write(operation: str, layer: str | None) -> str:
    if layer:
        fix = f"Make {layer} work out of place: build it with inplace=False."
    elif operation == "__setitem__":
        fix = "Collect the pieces and join them with torch.stack, or write into a clone()."
    elif operation == "copy_":
        fix = "Use a new tensor each time, or give the forward pass a clone() of this buffer."
    else:
        fix = "Make a new tensor instead (y = y + x, not y += x), or write to a clone()."
    return f"{fix}\n{_NO_SILENCERS}"


def second_backward(name: str, repeated: bool, after_update: bool) -> str:
    name = name.split(" (")[0]
    if repeated:
        fix = f"Compute {name} anew for each backward pass, or detach it if it is only a constant."
    else:
        fix = (
            f"Add the losses and call backward() once, or detach {name} for the loss that should "
            "not train what made it, or compute it anew."
        )
    if after_update:
        return (
            f"{fix}\nretain_graph=True is right only while the parameters behind it stay "
            "unchanged; after their update it gives a stale gradient or the in-place error."
        )
    return (
        f"{fix}\nretain_graph=True on the earlier pass is also right here, as long as no step "
        "comes between the two."
    )
