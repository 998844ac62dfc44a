/* Dropping a Python reference from a thread that may not hold the GIL, at any point in the process's life. */
#include <Python.h>

#ifdef _MSC_VER
#include <intrin.h>
#define ATOMIC_ADD(counter, step) (_InterlockedExchangeAdd(counter, step) + (step))
#else
#define ATOMIC_ADD(counter, step) __atomic_add_fetch(counter, step, __ATOMIC_SEQ_CST)
#endif

/* The number of drops under way, plus CLOSED once the interpreter is exiting. */
static volatile long drops = 0;
#define CLOSED (1L << 30)

static void drop_from_any_thread(PyObject *owner) {
  if (ATOMIC_ADD(&drops, 1) & CLOSED) { /* the process is ending: leak */
    ATOMIC_ADD(&drops, -1);
    return;
  }
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_DECREF(owner);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(state);
  ATOMIC_ADD(&drops, -1);
}

/* Call with the GIL. Returns how many drops are still under way. */
static long close_drops(void) {
  return ATOMIC_ADD(&drops, (drops & CLOSED) ? 0 : CLOSED) & ~CLOSED;
}

/* A forked child has none of the parent's other threads. */
static void forget_drops_under_way(void) { drops &= CLOSED; }
