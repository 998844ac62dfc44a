/* dlbridge's C API: take any Python array as a DLTensor, and give memory back as the caller's array type.
 *
 * Nothing links against dlbridge. Call dlbridge_import() once, as the module loads, and keep the table.
 * Every function needs the GIL. One that fails sets a Python exception and returns -1 or NULL. */
#ifndef DLBRIDGE_H
#define DLBRIDGE_H

#include <Python.h>

#include "dlbridge_dlpack.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only append to the table, so an extension works with its own version and all later ones. */
#define DLBRIDGE_API_VERSION 1

#define DLBRIDGE_WRITABLE 1u   /* you will write: refuses read-only memory, and tells torch's autograd */
#define DLBRIDGE_COMPACT 2u    /* row-major with no gaps, and aligned for its dtype */
#define DLBRIDGE_ALLOW_COPY 4u /* meet the other flags with a copy, whose changes the caller does not see */

/* Valid until released. Zero it first, and one cleanup path can release it whether or not it was filled. */
typedef struct {
  DLTensor tensor; /* always has strides; on the host and on CUDA, byte_offset is 0 */
  void *stream;    /* the CUstream or cudaStream_t to work on; NULL for other devices */
  int readonly;
  PyObject *handle; /* the dlbridge.Tensor that keeps the memory alive */
} DLBridgeView;

typedef struct {
  uint32_t version;

  /* View any array. Given `beside`, it must be on that view's device, and is made ready on its stream. */
  int (*acquire)(PyObject *array, uint32_t flags, const DLBridgeView *beside, DLBridgeView *view);

  /* View new, compact, uninitialised memory from the framework, device and stream of `beside`. */
  int (*allocate)(const DLBridgeView *beside, DLDataType dtype, int32_t ndim, const int64_t *shape,
                  DLBridgeView *view);

  /* View memory of your own that is ready on `stream`. The deleter runs exactly once, on failure too,
   * and on CUDA only after the work that uses the memory has finished. */
  int (*adopt)(DLManagedTensorVersioned *managed, void *stream, DLBridgeView *view);

  /* A new reference to the view's memory as an array of the same framework as `like`. It is a copy only if
   * that framework cannot hold the memory as it is. Queue your work first. The view is still to be released. */
  PyObject *(*as_array)(const DLBridgeView *view, PyObject *like);

  /* Call it once your work is queued; there is no need to wait for that work. It keeps any pending exception. */
  void (*release)(DLBridgeView *view);
} DLBridgeAPI;

static inline const DLBridgeAPI *dlbridge_import(void) {
  PyObject *module = PyImport_ImportModule("dlbridge.interop._c_api");
  if (!module) return NULL;
  Py_DECREF(module);
  const DLBridgeAPI *api = (const DLBridgeAPI *)PyCapsule_Import("dlbridge.interop._c_api.table", 0);
  if (api && api->version < DLBRIDGE_API_VERSION) {
    PyErr_Format(PyExc_ImportError, "this extension needs version %d of dlbridge's C API, and found %d; upgrade dlbridge",
                 DLBRIDGE_API_VERSION, (int)api->version);
    return NULL;
  }
  return api;
}

#ifdef __cplusplus
}
#endif
#endif
