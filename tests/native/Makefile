# make -C tests/native SANITIZE=address,undefined OUT=/some/folder

ROOT := ../..
TESTS ?= $(patsubst %_test.cpp,%,$(wildcard *_test.cpp))
PARTS ?= kernels links network operations ring collectives gpu engine process
SOURCES := main.cpp $(TESTS:=_test.cpp) $(wildcard $(PARTS:%=$(ROOT)/csrc/%/*.cpp))
OBJECTS := $(addprefix $(OUT)/,$(notdir $(SOURCES:.cpp=.o)))
FLAGS := -std=c++17 -O1 -g1 -pthread -ffp-contract=off -I$(ROOT)/csrc -MMD
ifdef SANITIZE
FLAGS += -fsanitize=$(SANITIZE) -fno-sanitize-recover=all
else
FLAGS += -O3
endif
ifeq ($(RINGREDUCE_WERROR),1)
FLAGS += -Wall -Wextra -Werror
endif
vpath %.cpp $(sort $(dir $(SOURCES)))

$(OUT)/native_tests: $(OBJECTS)
	$(CXX) $(FLAGS) $^ -ldl -o $@

# Reading the standard headers is half of most files' time.
STANDARD := algorithm atomic chrono condition_variable deque functional map memory mutex optional \
	string thread unordered_map vector
$(OUT)/standard.h.gch: Makefile
	@mkdir -p $(OUT)
	printf '#include <%s>\n' $(STANDARD) > $(OUT)/standard.h
	$(CXX) $(FLAGS) -x c++-header $(OUT)/standard.h -o $@

$(OUT)/%.o: %.cpp $(OUT)/standard.h.gch
	$(CXX) $(FLAGS) -include $(OUT)/standard.h -c $< -o $@

-include $(OBJECTS:.o=.d)
