// nanobind ships as source. Including it keeps the build's file list inside this project.
#include <nb_combined.cpp>
