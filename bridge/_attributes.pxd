# Other libraries' attributes and methods, without the lookup that Python repeats at each use.
# `self` must be known to be of the class that the descriptor was taken from.
cdef extern from *:
    """
    static inline PyObject *read_attribute(PyObject *descriptor, PyObject *self) {
      if (Py_IS_TYPE(descriptor, &PyGetSetDescr_Type)) {
        PyGetSetDef *definition = ((PyGetSetDescrObject *)descriptor)->d_getset;
        return definition->get(self, definition->closure);
      }
      return PyObject_CallMethod(descriptor, "__get__", "O", self);
    }

    static inline PyObject *call_method(PyObject *method, PyObject *self) {
      if (Py_IS_TYPE(method, &PyMethodDescr_Type)) {
        PyMethodDef *definition = ((PyMethodDescrObject *)method)->d_method;
        if (definition->ml_flags == METH_NOARGS) return definition->ml_meth(self, NULL);
      }
      return PyObject_CallOneArg(method, self);
    }
    """
    object read_attribute(object descriptor, object self)
    object call_method(object method, object self)
