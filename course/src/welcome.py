# %% [markdown]
# # Welcome to Grad Clinic
#
# Sooner or later, a training loop tells you that a variable *has been modified by an inplace
# operation*, or that you are *trying to backward through the graph a second time*. The popular
# cures make the message go away and leave the gradient wrong. This course teaches you to find the
# cause, to choose among the right repairs, and to prove that the gradient is correct.
#
# You should have trained a model in PyTorch. You need not have looked inside autograd, and you
# need no reinforcement learning, no GPU and no downloads.
#
# ## The course
#
# <!-- course map -->
#
# Take each lesson and then its exercises, about 90 minutes for the two. Where a lesson says
# **Predict**, commit to an answer before you run the next cell: a wrong prediction shows you
# exactly what there is to learn. Some cells are meant to fail.
#
# ## Your tools
#
# | Call | What it does |
# |:--|:--|
# | `gradclinic.check(name, answer)` | Compares your loop's gradients with the true ones |
# | `gradclinic.hint(name)` | Gives the next of three hints: where, why, what to change |
# | `gradclinic.progress()` | Shows which exercises you have passed |
# | `with gradclinic.watch():` | Names the tensor and the lines at fault, in any PyTorch code |
#
# Run this cell now (Shift+Enter) to see that everything is installed, and again whenever you come
# back.

# %% shows="exercises passed"
import gradclinic

gradclinic.progress()
