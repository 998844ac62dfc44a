"""Device work as a graph. A task runs only when the host waits for something that depends on it."""

import itertools

_submissions = itertools.count()


class Task:
    """An `eager` task is the opposite: it runs as soon as its dependencies have."""

    def __init__(self, action, dependencies, eager=False):
        self.action = action
        self.dependencies = pending(dependencies)
        self.eager = eager
        self.number = next(_submissions)
        self.done = False
        self._eager_followers = []

    def submit(self):
        if self.eager:
            for dependency in self.dependencies:
                dependency._eager_followers.append(self)
            if not self.dependencies:
                self._execute()
        return self

    def _execute(self):
        ready = [self]
        while ready:
            task = ready.pop()
            action, followers = task.action, task._eager_followers
            task.done, task.action, task.dependencies, task._eager_followers = True, None, set(), []
            action()
            ready += [follower for follower in followers if not pending(follower.dependencies)]


def pending(tasks):
    return {task for task in tasks if not task.done}


def _in_order(tasks):
    return sorted(tasks, key=lambda task: task.number)


def with_dependencies(tasks):
    """The unfinished tasks among these and all that they wait for, in order of submission."""
    found, unvisited = set(), pending(tasks)
    while unvisited:
        task = unvisited.pop()
        found.add(task)
        unvisited |= pending(task.dependencies) - found
    return _in_order(found)


def run(tasks):
    """Finish these tasks. Where the graph allows, later ones go first, against program order."""
    stack = _in_order(tasks)
    while stack:
        if waiting_for := pending(stack[-1].dependencies):
            stack += _in_order(waiting_for)
        elif not (task := stack.pop()).done:
            task._execute()
