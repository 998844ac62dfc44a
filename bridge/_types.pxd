cdef extern from *:
    """
    static inline int set_type_attribute(PyObject *type, const char *name, PyObject *value) {
      int status = PyDict_SetItemString(((PyTypeObject *)type)->tp_dict, name, value);
      PyType_Modified((PyTypeObject *)type);
      return status;
    }

    #define has_weak_references(o) (*(PyObject **)((char *)(o) + Py_TYPE(o)->tp_weaklistoffset) != NULL)
    """
    bint has_weak_references(object instance)  # of a type that allows them
    # Extension types refuse setattr. This leaves the type's C slots as they are.
    int set_type_attribute(object type, const char* name, object value) except -1
